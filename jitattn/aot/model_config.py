"""The attention layers of a model, from its config.json."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from jitattn.aot import file_values, warmup_file
from jitattn.aot.layer import Entry
from jitattn.core import config_files
from jitattn.core.config_files import Table
from jitattn.core.errors import InputError, JitAttnError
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
)
_HARMLESS = ("quantization_config", "compression_config", "max_window_layers", "num_local_experts")
_MAX_DEPTH = 1000
_ASKING_SECONDS = 300
_FETCH_SECONDS = 10.0
_WRITE_IT = "Describe its layers in a warm-up file, or let JITATTN_RECORD write one during a run."


def is_model(document: Table) -> bool:
    return not document.keys().isdisjoint(("model_type", "architectures", "num_attention_heads"))


def is_hub_name(config: str) -> bool:
    if config.lower().endswith((".json", ".toml", ".yaml", ".yml", ".lock")):
        return False
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?(@\w[\w./-]*)?", config, re.ASCII))


def fetch(name: str) -> str:
    """The config alone. Where the hub cannot be asked, a model that has been downloaded still has it."""
    from huggingface_hub import try_to_load_from_cache

    from jitattn.store import hub

    repo, revision = hub.split(name)
    try:
        return config_files.decode(hub.download(repo, revision, "config.json", _FETCH_SECONDS), name)
    except Exception as error:
        if isinstance(cached := try_to_load_from_cache(repo, "config.json", revision=revision), str):
            return config_files.read_text(Path(cached))
        raise InputError(
            f"{name} is no file or folder, and the hub gave no config.json for it: {hub.reason(error)}."
        ) from None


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
    def size(key: str, value: object) -> int:
        try:
            return file_values.whole(1)(value)
        except ValueError as error:
            raise InputError(f"{origin}: {key} is {config_files.brief(value)}, but {error}.") from None

    def given(key: str) -> int | None:
        return None if config.get(key) is None else size(key, config[key])

    heads = size("num_attention_heads", config.get("num_attention_heads"))
    window = _sliding_window(config)
    return {
        "heads": heads,
        "kv_heads": given("num_key_value_heads") or heads,
        "head_dim": given("head_dim") or size("hidden_size", config.get("hidden_size")) // heads,
        "window": [size("sliding_window", window) - 1, 0] if window else [-1, -1],
    }


def ask_transformers(configs: list[Table]) -> list[Table]:
    """In a child process, which is kept off the network and spares this one the imports."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-P", str(Path(__file__).with_name("model_layers.py"))]
    question = json.dumps(configs)
    try:
        child = subprocess.run(
            command, input=question, env=environment, capture_output=True, text=True, timeout=_ASKING_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise JitAttnError(f"transformers did not describe the model in {_ASKING_SECONDS} s. {_WRITE_IT}") from None
    if child.returncode:
        cause = child.stderr.strip().rpartition("\n")[2] or f"it ended with status {child.returncode}"
        raise JitAttnError(f"transformers failed ({cause}). Run `pip install -U 'jitattn[transformers]'`.")
    answers: list[Table] = json.loads(child.stdout)
    return answers


def _check_depth(config: Table, origin: str) -> None:
    """transformers would build every layer, and every expert in it."""
    for key, value in config.items():
        if isinstance(value, dict):
            _check_depth(value, origin)
        elif re.search(r"(^|_)(n_layer|layers|depth)$", key) and isinstance(value, int) and value > _MAX_DEPTH:
            raise InputError(f"{origin}: {key} is {config_files.brief(value)}, over the limit of {_MAX_DEPTH} layers.")


def _layers(config: Table, origin: str) -> list[Table]:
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
        _check_depth(config, origin)
        (answer,) = ask_transformers([config])
        for note in answer.get("notes", ()):
            warn_once(f"{origin}: {note}")
        if "layers" in answer:
            return list(answer["layers"])
        if "error" in answer:
            raise InputError(f"The attention layers of {origin} cannot be told: {answer['error']}. {_WRITE_IT}")
        obstacle, remedy = f"transformers does not know the model type {config_files.brief(family)}", _WRITE_IT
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


def _dtype(config: Table, origin: str) -> Any:
    text = config.get("text_config")
    for table in (config, text if isinstance(text, dict) else {}):
        if dtype := table.get("dtype") or table.get("torch_dtype"):
            return dtype
    warn_once(f"{origin} gives no dtype. Building for bfloat16; --dtype overrides it.")
    return "bfloat16"


def entries(config: Table, overrides: warmup_file.Choices, origin: str) -> list[Entry]:
    document = {"layer": _layers(config, origin), "dtype": None if "dtype" in overrides else _dtype(config, origin)}
    # An fp8 cache is the decoder's. A tower whose heads cannot be fp8 keeps none.
    return [
        replace(entry, kv_dtype=entry.dtype) if not entry.layer.causal and entry.layer.head_dim % 16 else entry
        for entry in warmup_file.entries(document, overrides, origin)
    ]
