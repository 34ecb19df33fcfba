"""The child process of model_config.py: reads configs as JSON, and answers with their attention layers.

Each model is built on torch's meta device, where it needs no memory, from transformers' own code and never the
model's. It is then run on a few tokens with an attention function that notes what it is asked.
"""

import contextlib
import functools
import inspect
import json
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.models.auto import modeling_auto

from jitattn.aot.indexed_models import has_indexer, has_sparse_layers

NAME = "jitattn_layers"
TOKENS = 8

# These could fetch or run code from elsewhere, and none changes the shape of attention.
_DROPPED_KEYS = ("auto_map", "quantization_config", "implementation")

# The signs of each trait of traits.py: a keyword of the attention function, and the name of a member of the layer.
_KEYWORDS = {
    "indices": "sparse",
    "block_indices": "sparse_blocks",
    "position_bias": "position_bias",
    "sinks": "token_sinks",
}
_MEMBERS = {
    "indexer": "sparse",
    "compressor": "compressed",
    "relative_(attention|position)_bias|rel_pos": "own_bias",
}

Table = dict[str, Any]
_seen: dict[nn.Module, list[Table]] = {}


class UnknownLayerError(Exception):
    """A layer can be neither run nor read."""


def _mask(*, local_size: int | None = None, batch_size: int, kv_length: int, **more: Any) -> Tensor:
    """Some families give a window only to the mask, so the mask carries it to the layer."""
    mask = torch.zeros(batch_size, 1, 1, kv_length, device="meta")
    mask.local_size = local_size  # type: ignore[attr-defined]
    mask.is_plain = not more.get("use_vmap")  # type: ignore[attr-defined]  # set for a model's own mask function
    return mask


def _passed_traits(mask: Any, keywords: Table) -> list[str]:
    """A slice of a plain mask is still plain. What a layer adds to one is lost, with the attribute."""
    if traits := [trait for name, trait in _KEYWORDS.items() if keywords.get(name) is not None]:
        return traits
    is_plain = mask is None or any(getattr(each, "is_plain", False) for each in (mask, getattr(mask, "_base", None)))
    return [] if is_plain else ["own_mask"]


def _spelt_traits(module: nn.Module) -> list[str]:
    """Of a layer that was not run. The keywords that its code can pass are among that code's constants."""
    constants = inspect.unwrap(type(module).forward).__code__.co_consts if _dispatches(module) else ()
    words = [word for each in constants for word in (each if isinstance(each, tuple) else [each])]
    return [trait for name, trait in _KEYWORDS.items() if name in words]


def _traits(module: nn.Module, config: Any, layer: Table) -> list[str]:
    """Members tell of a layer that was not run, and of what lies behind a mask of its own."""
    passed: list[str] = layer["traits"] if "traits" in layer else _spelt_traits(module)
    names = " ".join(name for name, _ in (*module.named_modules(), *module.named_parameters()))
    held = [trait for pattern, trait in _MEMBERS.items() if re.search(pattern, names)]
    traits = passed if passed not in ([], ["own_mask"]) else held or passed
    if "sparse" in passed or has_indexer(config):
        chosen = ["sparse" if trait == "compressed" else trait for trait in traits if trait != "own_mask"]
        return ["additive_mask", *dict.fromkeys(chosen + ["sparse"] * has_sparse_layers(config))]
    return traits


def _limits(config: Any, causal: bool, window: int | None, local_size: int | None) -> Table:
    if window:
        return {"window": [window - 1, 0 if causal else window - 1]}
    if local_size and local_size == getattr(config, "attention_chunk_size", None):
        return {"chunk": local_size}
    if local_size:
        return {"window": [local_size - 1, 0] if causal else [local_size, local_size]}
    return {}


def _has_sinks(module: nn.Module) -> bool:
    return isinstance(getattr(module, "sinks", None), Tensor)


def _attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any = None, **more: Any
) -> tuple[Tensor, None]:
    causal = bool(getattr(module, "is_causal", True) if more.get("is_causal") is None else more["is_causal"])
    layer = {
        "heads": q.shape[1],
        "kv_heads": k.shape[1],
        "head_dim": q.shape[-1],
        "head_dim_v": v.shape[-1],
        "causal": causal,
        "softcap": more.get("softcap") or 0.0,
        "sinks": more.get("s_aux") is not None or _has_sinks(module),
        "traits": _passed_traits(attention_mask, more),
        **_limits(
            getattr(module, "config", None),
            causal,
            more.get("sliding_window"),
            getattr(attention_mask, "local_size", None),
        ),
    }
    _seen.setdefault(module, []).append(layer)
    return q.new_empty(q.shape[0], q.shape[2], q.shape[1], v.shape[-1]), None


def _first(holders: tuple[Any, ...], *names: str) -> Any:
    return next((value for holder in holders for name in names if (value := getattr(holder, name, None))), None)


def _stated_limits(module: nn.Module, config: Any, causal: bool) -> Table:
    """Where the layer has no window of its own, its model may put the config's into the mask."""
    if reach := getattr(module, "one_sided_attn_window_size", None):
        return {"window": [reach, reach]}
    if hasattr(module, "sliding_window") or "Cross" in type(module).__name__:
        return _limits(config, causal, _first((module,), "sliding_window"), None)
    kinds, index = getattr(config, "layer_types", None), getattr(module, "layer_idx", None)
    kind = str(kinds[index] if kinds and index is not None else getattr(module, "attention_type", "sliding"))
    # In a tower, a `window_size` cuts the image into separate sequences, and is no mask.
    windows = ("sliding_window", "window_size") if causal else ("sliding_window",)
    names = ("attention_chunk_size",) if "chunk" in kind else windows if re.search("sliding|local", kind) else ()
    size = _first((config,), *names)
    return _limits(config, causal, None, size if isinstance(size, int) else None)


def _from_attributes(module: nn.Module, config: Any) -> Table | None:
    """For a layer that the tokens did not reach, as in a vision tower, or that computes attention by itself."""
    stated = functools.partial(_first, (module, getattr(module, "config", None)))
    heads = stated("num_heads", "num_attention_heads", "n_heads", "n_head")
    width = stated("embed_dim", "dim", "hidden_size", "d_model")
    if not isinstance(heads, int):
        return None
    head_dim = stated("qk_head_dim", "head_dim", "attention_head_size", "head_size", "key_value_proj_dim")
    if not isinstance(head_dim := head_dim or (isinstance(width, int) and width // heads), int) or not head_dim:
        return None
    groups = getattr(module, "num_key_value_groups", None)
    decoder = config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    decoder = decoder and config.model_type not in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    causal = bool(getattr(module, "is_causal", getattr(module, "is_decoder", decoder and not _dispatches(module))))
    return {
        "heads": heads,
        "kv_heads": heads // groups if groups else stated("num_kv_heads", "num_key_value_heads") or heads,
        "head_dim": head_dim,
        "head_dim_v": stated("v_head_dim") or head_dim,
        "causal": causal,
        "softcap": stated("attn_logit_softcapping") or 0.0,
        "sinks": _has_sinks(module),
        **_stated_limits(module, config, causal),
    }


def _with_absorbed_form(module: nn.Module, layer: Table) -> Iterator[Table]:
    """Servers decode MLA straight from its latent cache, which transformers never does."""
    yield layer
    if (rank := getattr(module, "kv_lora_rank", None)) and (rotary := getattr(module, "qk_rope_head_dim", None)):
        yield layer | {"kv_heads": 1, "head_dim": rank + rotary, "head_dim_v": rank, "qv": True}


def _has_alibi(module: nn.Module, config: Any) -> bool:
    takes_slopes = "alibi" in inspect.signature(module.forward).parameters
    return bool(getattr(getattr(config, "attn_config", config), "alibi", takes_slopes))


def _dispatches(module: nn.Module) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names


def _is_attention(module: nn.Module) -> bool:
    return _dispatches(module) or (
        type(module).__name__.endswith("Attention") and "transformers" in type(module).__module__
    )


def _holds_attention(module: nn.Module) -> bool:
    return any(map(_is_attention, module.modules()))


def _forgiving(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Experts and state-space layers look at values, which meta tensors lack. They keep their input's shape."""

    def run(*arguments: Any, **named: Any) -> Any:
        try:
            return forward(*arguments, **named)
        except Exception:
            return next(value for value in (*arguments, *named.values()) if isinstance(value, Tensor))

    return run


def _run(model: Any) -> None:
    for module in model.modules():
        if hasattr(getattr(module, "config", None), "_attn_implementation"):
            module.config._attn_implementation = NAME
        if not _holds_attention(module) and any(True for _ in module.parameters()):
            module.forward = _forgiving(module.forward)
    tokens = torch.zeros(1, TOKENS, dtype=torch.long, device="meta")
    for part in model.modules():
        unseen = any(_dispatches(module) and module not in _seen for module in part.modules())
        if unseen and isinstance(part, transformers.PreTrainedModel):
            inputs = {"input_ids": tokens, "decoder_input_ids": tokens, "use_cache": True}
            accepted = inspect.signature(part.forward).parameters
            with contextlib.suppress(Exception), torch.no_grad():  # what it does not reach is read from attributes
                part(**{name: value for name, value in inputs.items() if name in accepted})


def _cleaned(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_cleaned, value))
    if not isinstance(value, dict):
        return value
    if value.keys() == {"__float__"}:  # how transformers saves an infinity
        return float(value["__float__"])
    return {key: _cleaned(each) for key, each in value.items() if not any(word in key for word in _DROPPED_KEYS)}


def _named_classes(described: Table) -> list[Any]:
    classes = [getattr(transformers, str(name), None) for name in described.get("architectures") or ()]
    return [each for each in classes if isinstance(each, type) and getattr(each, "config_class", None)]


def _build(config: Any, classes: list[Any]) -> Any:
    config._attn_implementation = "eager"
    with torch.device("meta"):
        for named in classes:
            if isinstance(config, named.config_class):
                return named(config).eval()
        # A model that both listens and speaks has no bare form, and its config may name a class that is long gone.
        bare = config.model_type in modeling_auto.MODEL_MAPPING_NAMES
        automatic: Any = transformers.AutoModel if bare else transformers.AutoModelForMultimodalLM
        return automatic.from_config(config, trust_remote_code=False).float().eval()


def _build_parts(config: Any, classes: list[Any], notes: list[str]) -> list[Any]:
    """A tower may need a package that is not installed. The model's other parts are then built one by one."""
    try:
        return [_build(config, classes)]
    except ImportError:
        if config.get_text_config() is config:
            raise
    parts = []
    for name in config.sub_configs:
        try:
            parts += [_build(part, [])] if (part := getattr(config, name, None)) else []
        except ImportError as error:
            if part is config.get_text_config():
                raise
            notes.append(f"{name} is left out, as transformers cannot build it ({_reason(error).partition('. ')[0]}).")
    return parts


def _attention_modules(module: nn.Module, config: Any) -> Iterator[tuple[nn.Module, Any]]:
    """The innermost ones, each with the config of the nearest module that has one."""
    config = getattr(module, "config", config)
    inner = [found for child in module.children() for found in _attention_modules(child, config)]
    yield from inner or [(module, config)] * _is_attention(module)


def _layers_of(model: Any, notes: list[str]) -> Iterator[Table]:
    for module, config in _attention_modules(model, model.config):
        name, found = type(module).__name__, _seen.get(module, [])
        if not found and _seen and not _dispatches(module):
            notes.append(f"{name} is left out, as it does not go through transformers' attention interface.")
        elif not found and (layer := _from_attributes(module, config)):
            found = [layer]
            cause = "could not be run on text" if _dispatches(module) else "reaches jitattn only in a server's own code"
            notes.append(f"{name} {cause}, so its sizes and mask are read from its attributes.")
        elif not found:
            raise UnknownLayerError(f"{name} could not be run, and does not state its sizes")
        for layer in found:
            more = {"name": name, "traits": _traits(module, config, layer)}
            yield from _with_absorbed_form(module, layer | more | {"alibi": _has_alibi(module, config)})


def answer_for(described: Table) -> Table:
    """Has `layers` and `notes`, or an `error`, or nothing if transformers does not know the family."""
    family, classes, notes = str(described.get("model_type")), _named_classes(described), []
    if family in transformers.CONFIG_MAPPING:
        config_class = transformers.CONFIG_MAPPING[family]
    elif classes:
        config_class = classes[0].config_class
        notes.append(f"transformers does not know its model type, so it is read as a {classes[0].__name__}.")
    else:
        return {}
    config = config_class.from_dict(_cleaned(described) | {"model_type": config_class.model_type})
    parts = _build_parts(config, classes, notes)
    _seen.clear()
    for part in parts:
        _run(part)
    layers = [layer for part in parts for layer in _layers_of(part, notes)]
    if not layers:
        return {"error": "transformers builds it with no attention layer"}
    return {"layers": list({json.dumps(each): each for each in layers}.values()), "notes": list(dict.fromkeys(notes))}


def _reason(error: Exception) -> str:
    return " ".join(str(error).split())[:300]


def main() -> None:
    transformers.AttentionInterface.register(NAME, _attention)
    transformers.AttentionMaskInterface.register(NAME, _mask)
    answers = []
    with contextlib.redirect_stdout(sys.stderr):
        for described in json.load(sys.stdin):
            try:
                answers.append(answer_for(described))
            except UnknownLayerError as error:
                answers.append({"error": str(error)})
            except Exception as error:
                answers.append({"error": f"transformers cannot build it ({_reason(error)})"})
    json.dump(answers, sys.stdout)


if __name__ == "__main__":
    main()
