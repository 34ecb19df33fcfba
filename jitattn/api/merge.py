"""Merges attention over disjoint sets of keys. A state is an output and its base-2 LSE, as a wrapper's `run` gives."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from jitattn.core.options import Op
from jitattn.core.problem import Arguments, Call, Layout, Problem
from jitattn.core.variant import Variant
from jitattn.dispatch import describe
from jitattn.dispatch.lookup import run_described
from jitattn.families.torch.merge import merge

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_LSE_HINT = " The FlashAttention-style functions give an LSE that needs `lse.T / math.log(2)`."


def merge_state(v_a: Tensor, s_a: Tensor, v_b: Tensor, s_b: Tensor) -> tuple[Tensor, Tensor]:
    """Takes outputs of (tokens, heads, dim) and LSEs of (tokens, heads). Two empty states give (0, -inf)."""
    _check_pair(("v_a", "s_a", "v_b", "s_b"), v_a, s_a, v_b, s_b)
    return _merge(
        v=v_a, s=s_a, v_other=v_b, s_other=s_b, v_out=v_a.new_empty(v_a.shape), s_out=s_a.new_empty(s_a.shape)
    )


def merge_state_in_place(v: Tensor, s: Tensor, v_other: Tensor, s_other: Tensor, mask: Tensor | None = None) -> None:
    """Merges the other state into `v` and `s`, but for the tokens at which `mask` is false."""
    _check_pair(("v", "s", "v_other", "s_other"), v, s, v_other, s_other)
    if mask is not None:
        _check("mask", mask, (torch.bool, torch.uint8), v.shape[:1], v.device)
    _merge(v=v, s=s, v_other=v_other, s_other=s_other, v_out=v, s_out=s, mask=mask)


def merge_states(v: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
    """Reduces the second axis of (tokens, states, heads, dim) and (tokens, states, heads)."""
    _check_state("v", "s", v, s, "(tokens, states, heads, dim)")
    tokens, _, heads, dim = v.shape
    return _merge(v=v, s=s, v_out=v.new_empty(tokens, heads, dim), s_out=s.new_empty(tokens, heads))


def _merge(**call: Tensor | None) -> tuple[Any, Any]:
    if is_compiling():  # a compiler fuses it for itself
        merge(**call)  # type: ignore[arg-type]
    else:
        run_described(call, _describe)
    return call["v_out"], call["s_out"]


def _describe(call: Call) -> describe.Description:
    layouts = {name: Layout.of(tensor) for name, tensor in call.items() if tensor is not None}
    (*_, dim), _, dtype = layouts["v"]
    problem = Problem(
        op=Op.MERGE,
        variant=Variant(dtype=dtype, kv_dtype=dtype, head_dim=dim, head_dim_v=dim),
        device=describe.device_of(call["v"].device),
        layouts=Arguments(**layouts),
        is_aligned=not any(call[name].data_ptr() % 16 for name in layouts if name.startswith("v")),
        **({"needs_gradients": True} if describe.needs_gradients(call, layouts) else {}),
    )
    return describe.Description(problem, call["v"].device, differentiable=tuple(layouts), makers=[], renamed={})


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
        hint = _LSE_HINT if name.startswith("s") else ""
        raise ValueError(f"{name} has shape {tuple(given.shape)}, but must be {tuple(shape)}.{hint}")
    if device is not None and given.device != device:
        raise ValueError(f"{name} is on {given.device}, but must be on {device}. Move all tensors to one device.")
