"""Merges attention over disjoint sets of keys. A state is an output and its base-2 LSE, as a wrapper's `run` gives."""

import math

import torch
from torch import Tensor

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_LN_2 = math.log(2)


def merge_state(v_a: Tensor, s_a: Tensor, v_b: Tensor, s_b: Tensor) -> tuple[Tensor, Tensor]:
    """Takes outputs of (tokens, heads, dim) and LSEs of (tokens, heads). Two empty states give (0, -inf)."""
    _check_pair(("v_a", "s_a", "v_b", "s_b"), v_a, s_a, v_b, s_b)
    return _merged(v_a, s_a, v_b, s_b)


def merge_state_in_place(v: Tensor, s: Tensor, v_other: Tensor, s_other: Tensor, mask: Tensor | None = None) -> None:
    """Merges the other state into `v` and `s`, but for the tokens at which `mask` is false."""
    _check_pair(("v", "s", "v_other", "s_other"), v, s, v_other, s_other)
    if mask is not None:
        _check("mask", mask, (torch.bool, torch.uint8), v.shape[:1], v.device)
    new_v, new_s = _merged(v, s, v_other, s_other)
    if mask is not None:
        new_v, new_s = new_v.where(mask.bool()[:, None, None], v), new_s.where(mask.bool()[:, None], s)
    v.copy_(new_v)
    s.copy_(new_s)


def merge_states(v: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
    """Reduces the second axis of (tokens, states, heads, dim) and (tokens, states, heads)."""
    _check_state("v", "s", v, s, "(tokens, states, heads, dim)")
    if not v.shape[1]:
        return v.sum(1), s.sum(1).fill_(-torch.inf)
    peak = s.amax(1).clamp(min=torch.finfo(torch.float32).min)  # -inf would make NaN of `s - peak`
    weights = (s - peak[:, None]).exp2()
    total = weights.sum(1)
    return _weighted(v, s, weights / total[:, None]).sum(1).to(v.dtype), peak + total.log2()


def _merged(v_a: Tensor, s_a: Tensor, v_b: Tensor, s_b: Tensor) -> tuple[Tensor, Tensor]:
    lead = (s_a - s_b) * _LN_2
    v = _weighted(v_a, s_a, lead.sigmoid()).add_(_weighted(v_b, s_b, lead.neg().sigmoid()))
    return v.to(v_a.dtype), torch.logaddexp2(s_a, s_b)


def _weighted(v: Tensor, s: Tensor, weights: Tensor) -> Tensor:
    """In float32. An empty state adds nothing, whatever its output holds."""
    return (v * weights[..., None]).masked_fill_(s.isneginf()[..., None], 0)


def _check_pair(names: tuple[str, str, str, str], v_a: Tensor, s_a: Tensor, v_b: Tensor, s_b: Tensor) -> None:
    _check_state(names[0], names[1], v_a, s_a, "(tokens, heads, dim)")
    _check(names[2], v_b, (v_a.dtype,), v_a.shape, v_a.device)
    _check(names[3], s_b, (torch.float32,), s_a.shape, v_a.device)


def _check_state(v_name: str, s_name: str, v: Tensor, s: Tensor, axes: str) -> None:
    _check(v_name, v, _FLOATS)
    if v.ndim != axes.count(",") + 1:
        raise ValueError(f"{v_name} has shape {tuple(v.shape)}, but must be {axes}.")
    _check(s_name, s, (torch.float32,), v.shape[:-1], v.device)


def _check(
    name: str,
    given: object,
    dtypes: tuple[torch.dtype, ...],
    shape: torch.Size | None = None,
    device: torch.device | None = None,
) -> None:
    if not isinstance(given, Tensor) or given.dtype not in dtypes:
        found = f"dtype {given.dtype}" if isinstance(given, Tensor) else f"type {type(given).__name__}"
        raise TypeError(f"{name} has {found}, but must be a tensor of {' or '.join(map(str, dtypes))}.")
    if shape is not None and given.shape != shape:
        hint = " The FlashAttention-style functions give an LSE that needs `lse.T / math.log(2)`." * name.startswith(
            "s"
        )
        raise ValueError(f"{name} has shape {tuple(given.shape)}, but must be {tuple(shape)}.{hint}")
    if device is not None and given.device != device:
        raise ValueError(f"{name} is on {given.device}, but must be on {device}. Move all tensors to one device.")
