"""The child process of model_config.py: reads configs as JSON, and answers with their attention layers.

Each model is built on torch's meta device, where it needs no memory, from transformers' own code and never the
model's. It is then run on a few tokens with an attention function that notes what it is asked.
"""

import contextlib
import inspect
import json
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.models.auto import modeling_auto

NAME = "jitattn_survey"
TOKENS = 8

# These could fetch or run code from elsewhere, and none changes the shape of attention.
_DROPPED_KEYS = ("auto_map", "quantization_config", "implementation")

Table = dict[str, Any]
_seen: dict[nn.Module, list[Table]] = {}


def _mask(*, local_size: int | None = None, batch_size: int, kv_length: int, **more: Any) -> Tensor:
    """Some families give a window only to the mask, so the mask carries it to the layer."""
    mask = torch.zeros(batch_size, 1, 1, kv_length, device="meta")
    mask.local_size = local_size  # type: ignore[attr-defined]
    return mask


def _limits(module: Any, causal: bool, window: int | None, local_size: int | None) -> Table:
    if window:
        return {"window": [window - 1, 0 if causal else window - 1]}
    if local_size and local_size == getattr(module.config, "attention_chunk_size", None):
        return {"chunk": local_size}
    if local_size:
        return {"window": [local_size - 1, 0] if causal else [local_size, local_size]}
    return {}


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
        "sinks": more.get("s_aux") is not None or isinstance(getattr(module, "sinks", None), Tensor),
        **_limits(module, causal, more.get("sliding_window"), getattr(attention_mask, "local_size", None)),
    }
    _seen.setdefault(module, []).append(layer)
    return q.new_empty(q.shape[0], q.shape[2], q.shape[1], v.shape[-1]), None


def _first(module: nn.Module, *names: str) -> Any:
    holders = (module, getattr(module, "config", None))
    return next((value for holder in holders for name in names if (value := getattr(holder, name, None))), None)


def _from_attributes(module: nn.Module, config: Any) -> Table | None:
    """For a layer that the tokens did not reach, as in a vision tower, or that computes attention by itself."""
    heads = _first(module, "num_heads", "num_attention_heads", "n_heads", "n_head")
    width = _first(module, "embed_dim", "dim", "hidden_size", "d_model")
    if not isinstance(heads, int):
        return None
    head_dim = _first(module, "head_dim", "attention_head_size", "head_size", "key_value_proj_dim")
    if not isinstance(head_dim := head_dim or (isinstance(width, int) and width // heads), int) or not head_dim:
        return None
    groups = getattr(module, "num_key_value_groups", None)
    decoder = config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    decoder = decoder and config.model_type not in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    causal = bool(getattr(module, "is_causal", getattr(module, "is_decoder", decoder and not _dispatches(module))))
    return {
        "heads": heads,
        "kv_heads": heads // groups if groups else _first(module, "num_kv_heads", "num_key_value_heads") or heads,
        "head_dim": head_dim,
        "causal": causal,
        "head_dim_v": head_dim,
        **_limits(module, causal, getattr(module, "sliding_window", None), None),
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
    if not isinstance(value, dict):
        return value
    return {key: _cleaned(each) for key, each in value.items() if not any(word in key for word in _DROPPED_KEYS)}


def _build(described: Table) -> Any:
    config = transformers.CONFIG_MAPPING[described["model_type"]].from_dict(_cleaned(described))
    config._attn_implementation = "eager"
    classes = [getattr(transformers, str(name), None) for name in described.get("architectures") or ()]
    with torch.device("meta"):
        for named in classes:
            if isinstance(named, type) and isinstance(config, getattr(named, "config_class", None) or ()):
                return named(config).eval()
        automatic: Any = transformers.AutoModel
        return automatic.from_config(config, trust_remote_code=False).float().eval()


def survey(described: Table) -> Table:
    """Has `layers` and `notes`, or an `error`, or nothing if transformers does not know the family."""
    if str(described.get("model_type")) not in transformers.CONFIG_MAPPING:
        return {}
    model = _build(described)
    modules = [
        each for each in model.modules() if _is_attention(each) and not any(map(_holds_attention, each.children()))
    ]
    _seen.clear()
    _run(model)
    layers, notes = [], []
    for module in modules:
        name, found = type(module).__name__, _seen.get(module, [])
        if not found and _seen and not _dispatches(module):
            notes.append(f"{name} is left out, as it does not go through transformers' attention interface.")
        elif not found and (layer := _from_attributes(module, model.config)):
            found = [layer]
            notes.append(f"{name} could not be run on text, so its sizes and mask are read from its attributes.")
        elif not found:
            return {"error": f"{name} could not be run, and does not state its sizes"}
        alibi = {"alibi": _has_alibi(module, model.config)}
        layers += [form for layer in found for form in _with_absorbed_form(module, layer | alibi)]
    if not layers:
        return {"error": "transformers builds it with no attention layer"}
    return {"layers": list({json.dumps(each): each for each in layers}.values()), "notes": list(dict.fromkeys(notes))}


def main() -> None:
    transformers.AttentionInterface.register(NAME, _attention)
    transformers.AttentionMaskInterface.register(NAME, _mask)
    answers = []
    with contextlib.redirect_stdout(sys.stderr):
        for described in json.load(sys.stdin):
            try:
                answers.append(survey(described))
            except Exception as error:
                answers.append({"error": f"transformers cannot build it ({' '.join(str(error).split())[:300]})"})
    json.dump(answers, sys.stdout)


if __name__ == "__main__":
    main()
