"""DeepSeek V4 in its published form. transformers reads that too, but saves another, which the servers do not read."""

import json
from pathlib import Path
from typing import Any

import torch

# A layer of each kind. The servers' kernels for the residual streams are made for the real width.
FIELDS: dict[str, Any] = {"num_hidden_layers": 3, "compress_ratios": [0, 4, 128], "hidden_size": 4096}
FIELDS |= {"initializer_range": 0.02, "qk_rope_head_dim": 64, "num_nextn_predict_layers": 0}
FIELDS["rope_scaling"] = {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536}
FIELDS["rope_scaling"] |= {"beta_fast": 32, "beta_slow": 1}
FIELDS["max_position_embeddings"] = 16 * 65536
# Tokens choose their experts by a table, so that rounding never changes the choice.
FIELDS |= {"num_hash_layers": 3, "n_routed_experts": 8, "intermediate_size": 256, "topk_method": "noaux_tc"}

_UNPUBLISHED = "layer_types", "mlp_layer_types", "compress_rates", "rope_parameters", "partial_rotary_factor"
NAMES = {r"^model\.": "", r"^embed_tokens": "embed", r"^hc_head\.hc_": "hc_head_", r"\.attn\.norm\.": ".attn.kv_norm."}


def seed(model: Any) -> None:
    """What starts at zero."""
    for key, values in model.state_dict().items():
        if key.endswith("tid2eid"):
            order = torch.rand(len(values), FIELDS["n_routed_experts"]).argsort()
            values.copy_(order[:, : values.shape[1]])
        elif key.endswith("position_bias"):
            values.normal_()


def publish_config(folder: Path) -> None:
    config = json.loads((folder / "config.json").read_text())
    config = {key: value for key, value in config.items() if key not in _UNPUBLISHED} | FIELDS
    (folder / "config.json").write_text(json.dumps(config))
