"""The attention layers of a model, from its config.json."""

import re
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from jitattn.aot import asking, traits, warmup_file
from jitattn.aot.asking import WRITE_IT
from jitattn.aot.model_keys import as_size, size
from jitattn.aot.needs import Needs
from jitattn.core import config_files
from jitattn.core.config_files import Table
from jitattn.core.dtypes import HALVES, dtype_named
from jitattn.core.errors import InputError
from jitattn.core.log import warn_once

# Asking transformers takes seconds. These families need not ask, if the file has the keys for which their classes have
# defaults of their own. The tests hold each against transformers.
PLAIN_FAMILIES = {
    "llama": (),
    "mistral": ("num_key_value_heads", "sliding_window"),
    "mixtral": ("num_key_value_heads",),
    "phi3": (),
    "qwen2": ("num_key_value_heads",),
    "qwen3": ("num_key_value_heads", "head_dim"),
    "qwen3_moe": ("num_key_value_heads",),
}

# A key like this shapes attention in a way that only the model's code knows.
_NOT_PLAIN = re.compile(
    r"_config$|lora_rank|softcap|alibi|sink|chunk|window_|_window_size|local|multi_query|kv_heads|head_kv|kv_channels"
    r"|_configs$|per_layer|attn_layer|attn_type|attention_window|query_group"
    r"|_head_dim|cross_att|encoder|bidirectional|layer_types|block_type|pattern|mamba|linear_att|is_causal"
    r"|^index_|indexer|sparse_att|compress_ra|relative_att|rel_pos"
)
_HARMLESS = ("quantization_config", "compression_config", "max_window_layers", "num_local_experts")


def is_model(document: Table) -> bool:
    return not document.keys().isdisjoint(("model_type", "architectures", "num_attention_heads"))


def _unplain_keys(config: Table) -> list[str]:
    keys = [key for key, value in config.items() if value and _NOT_PLAIN.search(str(key)) and key not in _HARMLESS]
    if isinstance(kinds := config.get("layer_types"), list) and all(kind == "full_attention" for kind in kinds):
        keys = [key for key in keys if key != "layer_types"]
        return keys + ["sliding_window"] * bool(_sliding_window(config))
    keys += ["is_causal"] * (config.get("is_causal") is False)
    return keys + ["use_sliding_window"] * bool(config.get("use_sliding_window"))


def _sliding_window(config: Table) -> object:
    """Llama's code ignores the key, and Qwen's needs a switch."""
    family = str(config.get("model_type"))
    switch = family != "llama" and config.get("use_sliding_window", not family.startswith("qwen"))
    return config.get("sliding_window") if switch else None


def _plain_layer(config: Table, origin: str) -> Table:
    heads = size(config, "num_attention_heads", origin)
    head_dim = None if config.get("head_dim") is None else size(config, "head_dim", origin)
    window = _sliding_window(config)
    return {
        "heads": heads,
        "kv_heads": size(config, "num_key_value_heads", origin, heads),
        "head_dim": head_dim or size(config, "hidden_size", origin) // heads,
        "window": [as_size(window, "sliding_window", origin) - 1, 0] if window else [-1, -1],
    }


def _with_stated_indexer(found: list[Table], config: Table) -> list[Table]:
    """vLLM goes by the key, also in a family whose code in transformers ignores it."""
    if not config.get("index_topk") or any(layer["traits"] for layer in found):
        return found
    is_mla = any(layer.get("qv") for layer in found)  # only its absorbed form is then sparse
    return [layer | {"traits": ["sparse"] * bool(layer.get("qv") if is_mla else layer["causal"])} for layer in found]


def layers(config: Table, origin: str) -> list[Table]:
    family, unplain = str(config.get("model_type")), _unplain_keys(config)
    if config.get("auto_map"):
        warn_once(
            f"{origin} names code of its own, which is not run. JITATTN_COMPILE=warn shows whether it needs more."
        )
    needed = {"hidden_size", "num_attention_heads", *PLAIN_FAMILIES.get(family, ())}
    if family in PLAIN_FAMILIES and needed <= config.keys() and not unplain:
        return [_plain_layer(config, origin)]
    obstacle, remedy = "transformers is not installed", "Run `pip install 'jitattn[transformers]'`."
    if find_spec("transformers"):
        asking.check_depth(config, origin)
        (answer,) = asking.ask("transformers", [config])
        for note in answer.get("notes", ()):
            warn_once(f"{origin}: {note}")
        if "layers" in answer:
            return _with_stated_indexer(answer["layers"], config)
        if "error" in answer:
            raise InputError(f"The attention layers of {origin} cannot be told: {answer['error']}. {WRITE_IT}")
        obstacle, remedy = f"transformers does not know the model type {config_files.brief(family)}", WRITE_IT
    decoder = "CausalLM" in config_files.brief(config.get("architectures")) or "num_key_value_heads" in config
    if unplain or not decoder or "num_attention_heads" not in config:
        sign = f"it has {unplain[0]}" if unplain else "it does not look like a plain decoder"
        raise InputError(f"The attention layers of {origin} cannot be told: {sign}, and {obstacle}. {remedy}")
    layer = _plain_layer(config, origin)
    warn_once(
        f"{origin} is read as a plain causal decoder whose layers are all alike, since {obstacle}. "
        "JITATTN_COMPILE=warn shows whether a run needs more."
    )
    return [layer]


def _stated_dtype(config: Table) -> Any:
    text = config.get("text_config")
    tables = (config, text if isinstance(text, dict) else {})
    return next(filter(None, (table.get(key) for table in tables for key in ("dtype", "torch_dtype"))), None)


def is_16_bit(config: Table) -> bool:
    return dtype_named(_stated_dtype(config)) in HALVES


def _dtype(config: Table, origin: str) -> Any:
    if not (dtype := _stated_dtype(config)):
        warn_once(f"{origin} gives no dtype. Building for bfloat16; --dtype overrides it.")
    return dtype or "bfloat16"


def needs_of(found: list[Table], config: Table, overrides: warmup_file.Choices, origin: str) -> Needs:
    dtype = None if "dtype" in overrides else _dtype(config, origin)
    entries, unserved = traits.needs_of(found, dtype, overrides, origin)
    # An fp8 cache is the decoder's. A tower keeps none, and with such heads fp8 would cost it the cuda kernels.
    entries = [
        replace(entry, kv_dtype=entry.dtype) if not entry.layer.causal and entry.layer.head_dim % 16 else entry
        for entry in entries
    ]
    return Needs(entries, unserved)
