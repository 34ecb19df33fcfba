"""Small models with the heads of real ones and seeded weights, and the prompts that they are given.

A server's own dummy weights are so small that attention never reaches the logits.
"""

import copy
import random
import re
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers

from tools.benchmark.run import Run
from tools.servers import deepseek_v4, images
from tools.servers.case import Prompt

VOCABULARY, WIDTH, WEIGHT_STD = 2048, 1024, 0.04
_COMMON = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": 1024, "num_hidden_layers": 2}
_COMMON |= {"max_position_embeddings": 131072, "initializer_range": WEIGHT_STD, "tie_word_embeddings": False}
_COMMON |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def shrink(run: Run) -> int:
    """Lengths are divided by it."""
    return 1 if run.device == "cuda" else 16


def _heads(heads: int, kv_heads: int, **more: Any) -> dict[str, Any]:
    return {"num_attention_heads": heads, "num_key_value_heads": kv_heads, **more}


def _fields(name: str, shrink: int) -> tuple[str, dict[str, Any]]:
    windowed = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 512 // shrink}
    gemma = windowed | {"head_dim": 256, "tie_word_embeddings": True}
    experts = {"num_local_experts": 4, "num_experts_per_tok": 4, "swiglu_limit": 7.0}
    mla = _heads(16, 16, first_k_dense_replace=3, n_routed_experts=8, num_nextn_predict_layers=1, q_lora_rank=1536)
    sharing = {"num_hidden_layers": 4, "layer_types": windowed["layer_types"] * 2, "num_kv_shared_layers": 2}
    sharing["vocab_size_per_layer_input"] = VOCABULARY
    mrope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
    yarn = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 32.0, "original_max_position_embeddings": 4096}
    sparse = mla | {"index_topk": 2048 // shrink}
    glm5 = sparse | {"indexer_rope_interleave": True}
    routing = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_intermediate_size": 1024}
    return {
        "llama": ("llama", _heads(32, 8, head_dim=128)),
        "one-kv-head": ("llama", _heads(16, 1, head_dim=128)),
        "gemma2": ("gemma2", _heads(16, 8, **gemma, attn_logit_softcapping=5.0, hidden_act="gelu_pytorch_tanh")),
        "gptoss": ("gpt_oss", _heads(64, 8, **windowed, head_dim=64, **experts)),
        "gemma3": ("gemma3", _heads(8, 4, **gemma)),
        "gemma4": (
            "gemma4",
            _heads(8, 2, **gemma, use_bidirectional_attention="vision", hidden_size_per_layer_input=0),
        ),
        "gemma4-small": ("gemma4", _heads(8, 2, **gemma | sharing)),  # with no two-way mask
        "qwen2_5_vl": ("qwen2_5_vl", _heads(8, 2, rope_parameters=mrope)),
        "deepseek": ("deepseek_v3", mla),
        "deepseek-yarn": ("deepseek_v3", mla | {"rope_parameters": yarn | {"mscale": 1.0, "mscale_all_dim": 1.0}}),
        "deepseek32": ("deepseek_v32", sparse),
        "deepseek4": ("deepseek_v4", deepseek_v4.FIELDS),
        "glm5": ("glm_moe_dsa", glm5),
        "glm5-experts": ("glm_moe_dsa", glm5 | routing),  # SGLang's layer for multi-token prediction always has some
    }[name]


def make(name: str, folder: Path, device: str, shrink: int) -> Any:
    """Saves the model in bfloat16. Gives the same weights in float32, under eager attention."""
    family, fields = _fields(name, shrink)
    fields, kind = _COMMON | copy.deepcopy(fields), transformers.AutoModelForCausalLM
    if family in images.FAMILIES:
        fields, kind = images.config_fields(family, fields, shrink), transformers.AutoModelForImageTextToText
    torch.manual_seed(0)
    with torch.device(device):
        config = transformers.AutoConfig.for_model(family, **fields)
        model = kind.from_config(config, attn_implementation="eager", experts_implementation="eager").eval()
    if family == "deepseek_v4":
        deepseek_v4.seed(model)
    for key, weight in model.requires_grad_(False).named_parameters():
        if key.endswith("sinks"):
            weight.normal_(4, 2)
        elif key.endswith("mm_input_projection_weight"):  # it starts at zero
            weight.normal_(0, 0.15)
        elif family == "gemma4" and key.endswith("q_norm.weight"):  # it has no softmax scale
            weight.fill_(0.1)
        weight.data = weight.bfloat16()
    model.save_pretrained(folder)
    if family == "gemma3":
        _rename_weights(folder / "model.safetensors", images.GEMMA3_NAMES)
    elif family == "deepseek_v4":
        _rename_weights(folder / "model.safetensors", deepseek_v4.NAMES)
        deepseek_v4.publish_config(folder)
    images.save_processor(family, folder, VOCABULARY, shrink)
    if fields.get("num_nextn_predict_layers"):
        safetensors.torch.save_file(_predictor(model.state_dict(), fields), folder / "predictor.safetensors")
    return model.float()


def _rename_weights(file: Path, names: dict[str, str]) -> None:
    weights = safetensors.torch.load(file.read_bytes())
    for pattern, name in names.items():
        weights = {re.sub(pattern, name, key): value for key, value in weights.items()}
    safetensors.torch.save_file(weights, file)


def _predictor(weights: dict[str, torch.Tensor], fields: dict[str, Any]) -> dict[str, torch.Tensor]:
    """A layer for multi-token prediction. It repeats the model's first, so that some of its drafts are accepted."""
    first = "model.layers.0."
    layer = {key.removeprefix(first): value for key, value in weights.items() if key.startswith(first)}
    if "topk_method" in fields:  # the shared expert is that layer's MLP, and the routed ones add nothing
        experts = fields["n_routed_experts"]
        for key in [key for key in layer if key.startswith("mlp.")]:
            weight = layer[key.replace("mlp", "mlp.shared_experts")] = layer.pop(key)
            layer |= {key.replace("mlp", f"mlp.experts.{each}"): torch.zeros_like(weight) for each in range(experts)}
        layer |= {
            "mlp.gate.weight": torch.eye(experts, WIDTH),
            "mlp.gate.e_score_correction_bias": torch.zeros(experts),
        }
    layer |= {"enorm.weight": torch.full([WIDTH], WEIGHT_STD), "hnorm.weight": torch.ones(WIDTH)}
    layer |= {
        "eh_proj.weight": torch.eye(WIDTH, 2 * WIDTH),
        "embed_tokens.weight": weights["model.embed_tokens.weight"],
    }
    layer |= {
        "shared_head.norm.weight": weights["model.norm.weight"],
        "shared_head.head.weight": weights["lm_head.weight"],
    }
    return {f"model.layers.2.{key}": value.to("cpu", torch.bfloat16, copy=True) for key, value in layer.items()}


def batches(name: str, shrink: int) -> list[list[Prompt]]:
    """Long and short prompts together, and then some whose starts are in the cache."""
    generator = random.Random(0)

    def text(length: int) -> list[int]:
        return generator.choices(range(len(images.SPECIAL), VOCABULARY), k=-(-length // shrink))

    lengths = (3000, 1500, 1, 5, 17, 33, 64, 129, 255, 700) if shrink == 1 else (3000, 1500, 1)
    first = [Prompt(text(length)) for length in lengths]
    second = [
        Prompt(first[0].tokens + text(40)),
        Prompt(first[1].tokens[: 1024 // shrink] + text(400)),
    ]
    if name in images.FAMILIES:
        mark, start = images.MARKS[name], text(200)
        first += [Prompt(start + mark + text(9) + mark + text(1), (1, 2)), Prompt(text(900) + mark + text(2), (3,))]
        second += [Prompt(start + mark + text(3), (1,)), Prompt(text(1) + mark + text(1), (4,))]
    return [first, second]
