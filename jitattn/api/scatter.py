"""Writes a step's keys and values to their slots of a server's cache, and quantises them on the way."""

import torch
from torch import Tensor

from jitattn.core.options import Op
from jitattn.core.problem import Arguments, Call, Layout, Problem
from jitattn.core.variant import Variant
from jitattn.dispatch import describe
from jitattn.dispatch.lookup import run_described
from jitattn.families.torch import scatter as in_torch


def scatter(
    k: Tensor,
    k_cache: Tensor,
    v: Tensor | None = None,
    v_cache: Tensor | None = None,
    slots: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    first_slot: int = 0,
) -> None:
    """Takes (tokens, heads, dim), and caches of ([pages,] slots, heads, dim). Keys and values may differ in both sizes.

    Tokens beyond `slots` are left out, and so is one whose slot is below `first_slot` or beyond the cache. Without
    `slots`, a token's is its own number. For an fp8 cache, numbers are divided by their head's descale, and saturate.
    """
    call: Call = {"k": k, "k_cache": k_cache, "v": v, "v_cache": v_cache}
    call |= {"slots": slots, "k_descale": k_descale, "v_descale": v_descale, "first_slot": first_slot}
    if not (k if slots is None else slots).shape[0]:
        return
    if torch.compiler.is_compiling():  # a compiler fuses it for itself
        in_torch.scatter(call, first_slot)
    else:
        run_described(call, describe_write)


def quantised(tokens: Tensor, descale: Tensor | None = None) -> Tensor:
    """An fp8 copy of (tokens, heads, dim). torch's cast takes three times as long for a view, and does not saturate."""
    if torch.compiler.is_compiling():
        return in_torch.quantised(tokens, descale)
    result = tokens.new_empty(tokens.shape, dtype=torch.float8_e4m3fn)
    scatter(tokens, result, k_descale=descale)
    return result


def describe_write(call: Call) -> describe.Description:
    """The call may have further tensors, for a kernel that does more."""
    k, tensors = call["k"], {name: tensor for name, tensor in call.items() if isinstance(tensor, Tensor)}
    layouts = {name: Layout.of(tensor) for name, tensor in tensors.items()}
    for name, tensor in tensors.items():
        if tensor.device != k.device:
            raise ValueError(f"{name} is on {tensor.device}, but k is on {k.device}.")
    slots, parts = layouts.get("slots"), [name for name in "kv" if name in layouts]
    if slots and (len(slots.shape) != 1 or slots.dtype not in ("int32", "int64")):
        raise ValueError(f"slots is {slots.dtype} of {slots.shape}, but must be int32 or int64, with one axis.")
    tokens = slots.shape[0] if slots else len(k)
    for name in parts:
        _check_part(name, layouts, tokens)
    heads = [tensor for name, tensor in tensors.items() if name != "slots" and not name.endswith("descale")]
    problem = Problem(
        op=Op.SCATTER,
        variant=Variant(layouts["k"].dtype, layouts["k_cache"].dtype, k.shape[-1], layouts[parts[-1]].shape[-1]),
        device=describe.device_of(k.device),
        layouts=Arguments(**layouts),
        batch=tokens,
        first_slot=call["first_slot"],
        is_aligned=not any(each.data_ptr() % (8 * each.element_size()) for each in heads),
    )
    return describe.Description(problem, k.device, differentiable=(), makers=[], renamed={})


def _check_part(name: str, layouts: dict[str, Layout], tokens: int) -> None:
    new, cache, keys = layouts[name], layouts[f"{name}_cache"], layouts["k_cache"]
    if len(new.shape) != 3 or new.shape[0] < tokens or new.dtype != layouts["k"].dtype:
        raise ValueError(f"{name} is {new.dtype} of {new.shape}, but must be like k, with {tokens} tokens or more.")
    expected = (*keys.shape[:-2], *new.shape[1:])
    if len(expected) not in (3, 4) or (cache.shape, cache.dtype) != (expected, keys.dtype):
        raise ValueError(f"{name}_cache is {cache.dtype} of {cache.shape}, which does not suit {name} of {new.shape}.")
    check_descale(f"{name}_descale", layouts, new.shape[1])


def check_descale(name: str, layouts: dict[str, Layout], heads: int) -> None:
    descale = layouts.get(name)
    if descale and (descale.dtype != "float32" or descale.shape not in ((), (1,), (heads,))):
        raise ValueError(f"{name} is {descale.dtype} of {descale.shape}, not one float32 or one a head.")
