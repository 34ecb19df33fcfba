"""In place of torch's `scaled_dot_product_attention`, and of `torch.nn.attention.flex_attention`."""

import importlib
from collections.abc import Callable
from typing import Any

from torch import Tensor

from jitattn.api import sdpa
from jitattn.compat.unserved import refuse

# These are torch's own, whose masks `flex_attention` takes. Their module takes a second to import.
_OF_FLEX_ATTENTION = (
    "AuxOutput",
    "AuxRequest",
    "BlockMask",
    "and_masks",
    "create_block_mask",
    "create_mask",
    "noop_mask",
    "or_masks",
)


def __getattr__(name: str) -> Any:
    if name not in _OF_FLEX_ATTENTION:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("torch.nn.attention.flex_attention"), name)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Takes (..., heads, tokens, dim). `is_causal` starts at the first key, and a row that sees no key gives zeros."""
    faces_last_key = False
    if attn_mask is not None and (variant := getattr(attn_mask, "variant", None)):  # torch.nn.attention.bias.CausalBias
        attn_mask, is_causal, faces_last_key = None, True, variant.name == "LOWER_RIGHT"
    return sdpa.attend(
        query, key, value, scale, enable_gqa,
        attn_mask=attn_mask, dropout_p=dropout_p, is_causal=is_causal, faces_last_key=faces_last_key,
    )[0]  # fmt: skip


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Any] | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    """Takes (batch, heads, tokens, dim), and gives hooks each query's index from 0. It needs no `torch.compile`."""
    if return_aux is not None and return_aux.max_scores:
        refuse("flex_attention", "return_aux with max_scores", "Ask for lse, which is at most log(keys) above it.")
    if return_aux is not None and return_lse:
        raise ValueError("flex_attention got both return_lse and return_aux. Pass AuxRequest(lse=True) alone.")
    if block_mask is not None:
        from jitattn.hooks.flex_masks import converted

        block_mask = converted(block_mask, query.shape[-2], key.shape[-2])
    wants_lse = return_lse or (return_aux is not None and return_aux.lse)
    out, lse = sdpa.attend(
        query, key, value, scale, enable_gqa, score_mod=score_mod, block_mask=block_mask, return_lse=wants_lse
    )
    if return_aux is not None:
        return out, __getattr__("AuxOutput")(lse=lse)
    return (out, lse) if return_lse else out
