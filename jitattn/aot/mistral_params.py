"""The attention layers of a model in Mistral's own format, from its params.json."""

from jitattn.aot.model_keys import as_size, refuse_typos, section, size
from jitattn.core.config_files import Table
from jitattn.core.errors import InputError

_MLA = ("qk_nope_head_dim", "qk_rope_head_dim", "kv_lora_rank", "v_head_dim")
_KEYS = ("dim", "n_heads", "n_kv_heads", "head_dim", "sliding_window", "vision_encoder", "multimodal", *_MLA)


def is_params(document: Table) -> bool:
    """DistilBERT's config has the same keys, but also a model type of transformers'."""
    has_keys = len(document.keys() & {"dim", "n_heads", "n_layers"}) > 1
    return has_keys and document.get("model_type", "transformer") == "transformer"


def _windows(params: Table, origin: str) -> list[list[int]]:
    """A list is a pattern that repeats over the layers, where null is a layer that does not slide."""
    given = params.get("sliding_window") or None
    sizes = given if isinstance(given, list) else [given]
    return [[-1, -1] if each is None else [as_size(each, "sliding_window", origin) - 1, 0] for each in sizes]


def _decoder(params: Table, origin: str) -> list[Table]:
    heads = size(params, "n_heads", origin)
    if not any(map(params.get, _MLA)):
        head_dim = size(params, "head_dim", origin, size(params, "dim", origin) // heads)
        kv_heads = size(params, "n_kv_heads", origin, heads)
        return [{"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim, "window": _windows(params, origin)}]
    plain, rotary, rank, values = (size(params, key, origin) for key in _MLA)
    absorbed = {"heads": heads, "kv_heads": 1, "head_dim": rank + rotary, "head_dim_v": rank, "qv": True}
    return [
        {"heads": heads, "kv_heads": heads, "head_dim": plain + rotary, "head_dim_v": values},
        absorbed | {"traits": ["sparse"] if params.get("dsa") else []},
    ]


def _vision(encoder: Table, origin: str) -> Table:
    heads = size(encoder, "num_attention_heads", origin)
    head_dim = size(encoder, "hidden_size", origin) // heads
    return {"heads": heads, "kv_heads": heads, "head_dim": head_dim, "causal": False}


def _audio(encoder: Table, origin: str) -> Table:
    heads, causal = size(encoder, "n_heads", origin), encoder.get("causal") or False
    layer = {"heads": heads, "kv_heads": heads, "head_dim": size(encoder, "head_dim", origin), "causal": causal}
    return layer | ({"window": _windows(encoder, origin)} if causal else {})


def layers(params: Table, origin: str) -> list[Table]:
    refuse_typos(params, _KEYS, origin)
    found, towers = _decoder(params, origin), section(params, "multimodal", origin)
    if vision := section(towers, "vision_encoder_args", origin) or section(params, "vision_encoder", origin):
        found.append(_vision(vision, f"{origin}, in its vision encoder,"))
    if audio := section(section(towers, "whisper_model_args", origin), "encoder_args", origin):
        found.append(_audio(audio, f"{origin}, in its audio encoder,"))
    if towers and not (vision or audio):
        raise InputError(f"{origin}: multimodal has neither vision_encoder_args nor whisper_model_args.encoder_args.")
    return found
