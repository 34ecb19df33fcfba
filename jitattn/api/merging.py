"""Merges attention over disjoint sets of keys. A state is an output and its base-2 LSE, as a wrapper's `run` gives."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.compiler import is_compiling

from jitattn import settings
from jitattn.api import describe
from jitattn.api.dispatch import key_of, remember
from jitattn.backends import selector, triton
from jitattn.backends.selector import Backend
from jitattn.backends.torch import states
from jitattn.problem import Layout, StateOperands
from jitattn.variant import DType, Variant

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_KERNEL_DTYPES: dict[torch.dtype, DType] = {torch.float16: "float16", torch.bfloat16: "bfloat16"}
_LSE_HINT = " The FlashAttention-style functions give an LSE that needs `lse.T / math.log(2)`."


def merge_state(v_a: Tensor, s_a: Tensor, v_b: Tensor, s_b: Tensor) -> tuple[Tensor, Tensor]:
    """Takes outputs of (tokens, heads, dim) and LSEs of (tokens, heads). Two empty states give (0, -inf)."""
    _check_pair(("v_a", "s_a", "v_b", "s_b"), v_a, s_a, v_b, s_b)
    return _merge(StateOperands(v_a, s_a, v_b, s_b, v_a.new_empty(v_a.shape), s_a.new_empty(s_a.shape)))


def merge_state_in_place(v: Tensor, s: Tensor, v_other: Tensor, s_other: Tensor, mask: Tensor | None = None) -> None:
    """Merges the other state into `v` and `s`, but for the tokens at which `mask` is false."""
    _check_pair(("v", "s", "v_other", "s_other"), v, s, v_other, s_other)
    if mask is not None:
        _check("mask", mask, (torch.bool, torch.uint8), v.shape[:1], v.device)
    _merge(StateOperands(v, s, v_other, s_other, v, s, mask))


def merge_states(v: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
    """Reduces the second axis of (tokens, states, heads, dim) and (tokens, states, heads)."""
    _check_state("v", "s", v, s, "(tokens, states, heads, dim)")
    tokens, _, heads, dim = v.shape
    return _merge(StateOperands(v, s, None, None, v.new_empty(tokens, heads, dim), s.new_empty(tokens, heads)))


@settings.remembered
def _known_merges() -> dict[int | None, Callable[..., None]]:
    return {}


def _merge(operands: "StateOperands[Tensor]") -> tuple[Tensor, Tensor]:
    merge: Callable[..., None] | None = states.merge  # which a compiler fuses for itself
    if not is_compiling():
        known, (key, gradients) = _known_merges(), key_of(operands, ())
        if (merge := known.get(key)) is None:
            merge = (None if gradients else _kernel_for(operands)) or states.merge
            remember(known, key, merge)
    merge(*operands)  # type: ignore[misc]
    return operands.v_out, operands.s_out


def _kernel_for(operands: "StateOperands[Tensor]") -> Callable[..., None] | None:
    device, dtype = describe.device_of(operands.v.device), _KERNEL_DTYPES.get(operands.v.dtype)
    forced, outputs = selector.forced_backend(), (operands.v, operands.v_other, operands.v_out)
    if forced is Backend.TORCH or (not device.arch and (forced is not Backend.TRITON or device.kind != "cpu")):
        return None
    if dtype is None or triton.variant_refusal(Variant(dtype, dtype, 8, 8), device.arch):
        return None
    if not all(_is_aligned(output) for output in outputs if output is not None):
        return None
    if 0 in (*operands.v_out.stride(), *operands.s_out.stride()):  # torch refuses to write to an expanded tensor
        return None
    from jitattn.backends.triton.states import prepare

    return prepare(StateOperands._make(None if each is None else Layout.of(each) for each in operands), dtype, device)


def _is_aligned(output: Tensor) -> bool:
    *strides, last = output.stride()
    sizes = (output.data_ptr() // 2, output.shape[-1], *strides)
    return output.numel() > 0 and last == 1 and not any(size % 8 for size in sizes)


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
