"""Importing this module lets a diffusers model take `set_attention_backend("jitattn")`."""

from typing import Any

from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry
from torch import Tensor

from jitattn.api import sdpa


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    _parallel_config: object = None,
) -> Any:
    """Takes (batch, tokens, heads, dim), and reads a mask as diffusers' own SDPA backend does."""
    if _parallel_config is not None:
        raise NotImplementedError("jitattn's backend for diffusers has no context parallelism. Use the native one.")
    if attn_mask is not None and attn_mask.shape == (len(query), key.shape[1]):
        attn_mask = attn_mask[:, None, None]
    q, k, v = (each.transpose(1, 2) for each in (query, key, value))
    out, lse = sdpa.attend(
        q, k, v, scale, enable_gqa, attn_mask=attn_mask, dropout_p=dropout_p, is_causal=is_causal, return_lse=return_lse
    )
    return out.transpose(1, 2) if lse is None else (out.transpose(1, 2), lse.transpose(1, 2))


# diffusers lists its backends in an enum, and has no way to add one.
_name: Any = str.__new__(AttentionBackendName, "jitattn")
_name._name_, _name._value_ = "JITATTN", "jitattn"
AttentionBackendName._member_map_["JITATTN"] = AttentionBackendName._value2member_map_["jitattn"] = _name
_AttentionBackendRegistry.register(_name)(_attention)
