"""Attention as torch defines it: queries count from 0, `is_causal` starts at the first key, and masks are tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from jitattn.api.dropout import dropout_options
from jitattn.core.problem import Call
from jitattn.dispatch import heads_first
from jitattn.dispatch.bound_hooks import GivenHooks

# With no more queries than these, the keys are split as they are in decoding.
FEW_QUERIES = 16

# Models hide keys with their dtype's least number. A row with no other key gets their mean, so it must stay finite.
_LEAST_BIAS = -1e28


def _from_zero(hook: Callable[..., Any], offset: int) -> Callable[..., Any]:
    """jitattn gives a hook the query's position among the keys."""
    return lambda score, b, h, q_idx, kv_idx: hook(score, b, h, q_idx - offset, kv_idx)


def _hooks_of(mask: Tensor, offset: int) -> GivenHooks:
    def visible(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        return mask[b, h, q_idx - offset, kv_idx]

    def biased(score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        bias = mask[b, h, q_idx - offset, kv_idx].float()
        return score + torch.where(bias == -torch.inf, bias, bias.clamp(min=_LEAST_BIAS))

    return GivenHooks(mask_mods=(visible,)) if mask.dtype == torch.bool else GivenHooks(score_mod=biased)


def _expanded(mask: object, shape: tuple[int, ...]) -> Tensor:
    if not isinstance(mask, Tensor) or not (mask.dtype == torch.bool or mask.is_floating_point()):
        found = f"dtype {mask.dtype}" if isinstance(mask, Tensor) else f"type {type(mask).__name__}"
        raise TypeError(f"attn_mask has {found}, but must be a boolean or a floating tensor.")
    if mask.ndim > len(shape) or any(n not in (1, m) for n, m in zip(mask.shape[::-1], shape[::-1], strict=False)):
        raise ValueError(f"attn_mask has shape {tuple(mask.shape)}, but must broadcast to {shape}.")
    return mask.expand(shape)


def _as_four_axes(tensors: tuple[Tensor, ...], enable_gqa: bool) -> tuple[list[Tensor], tuple[int, ...]]:
    """Broadcasts all axes before the tokens, but for grouped heads. Also gives the result's."""
    if min(each.ndim for each in tensors) < 2:
        raise ValueError(
            f"query, key and value have shapes {[tuple(each.shape) for each in tensors]}, but need (..., tokens, dim)."
        )
    own = 3 if enable_gqa else 2
    try:
        shared = tuple(torch.broadcast_shapes(*(each.shape[:-own] for each in tensors)))  # type: ignore[no-untyped-call]
    except RuntimeError:
        raise ValueError(
            f"query, key and value have shapes {[tuple(each.shape) for each in tensors]}, whose leading axes do not "
            "broadcast. For grouped heads, pass enable_gqa=True."
        ) from None
    expanded = [each.expand(*shared, *each.shape[-own:]) for each in tensors]
    return [_flattened(each) for each in expanded], tuple(expanded[0].shape[:-2])


def _flattened(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -4) if tensor.ndim >= 4 else tensor[(None,) * (4 - tensor.ndim)]


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float | None,
    enable_gqa: bool,
    *,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    faces_last_key: bool = False,
    score_mod: Callable[..., Any] | None = None,
    block_mask: object = None,
    return_lse: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Takes (..., heads, tokens, dim). With `faces_last_key`, the causal mask ends at the last key instead."""
    if torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(kind := query.device.type):
        query, key, value = (each.to(torch.get_autocast_dtype(kind)) for each in (query, key, value))
    q_shape, k_shape, leading = query.shape, key.shape, None
    if not (
        len(q_shape) == len(k_shape) == value.ndim == 4
        and q_shape[0] == k_shape[0]
        and (enable_gqa or q_shape[1] == k_shape[1])
    ):
        (query, key, value), leading = _as_four_axes((query, key, value), enable_gqa)
    queries, keys = q_shape[-2], k_shape[-2]
    if attn_mask is not None:
        attn_mask = _flattened(_expanded(attn_mask, (*(q_shape[:2] if leading is None else leading), queries, keys)))
    decodes = queries <= FEW_QUERIES and queries < keys and not torch.are_deterministic_algorithms_enabled()
    call: Call = {"q": query, "k": key, "v": value, "softmax_scale": scale, "num_splits": 0 if decodes else 1}
    if is_causal:
        if queries < keys and not faces_last_key:  # no query sees the others
            call["k"], call["v"], keys = key[:, :, :queries], value[:, :, :queries], queries
        call["window_right"] = 0 if faces_last_key else queries - keys
    if attn_mask is not None:
        call["hooks"] = _hooks_of(attn_mask, keys - queries)
    elif score_mod is not None or block_mask is not None:
        call["hooks"] = GivenHooks(score_mod and _from_zero(score_mod, keys - queries), block_mask=block_mask)
    if dropout_p:
        call.update(dropout_options(dropout_p, call["v"]))
    if return_lse:
        call["return_softmax_lse"] = True
    out, lse = heads_first.dispatch(call)
    if leading is None:
        return out, lse
    return out.reshape(*leading, *out.shape[2:]), None if lse is None else lse.reshape(*leading, queries)
