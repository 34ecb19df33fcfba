"""The arguments of the kernels that write tokens to their slots, in CUDA and in Triton alike."""

import math
from collections.abc import Collection

from jitattn.core.dtypes import FP8, HALVES
from jitattn.core.problem import Layout, Problem
from jitattn.core.variant import Variant
from jitattn.families.strides import stride_names

STRIDES = stride_names("k", "k_cache", "v", "v_cache", rows="token")
CHUNK_CHANNELS = 8


def dtype_limit(variant: Variant, _: str) -> str | None:
    is_served = variant.dtype in HALVES and variant.kv_dtype in (variant.dtype, FP8)
    return None if is_served else "it only copies 16-bit tokens, or quantises them"


def layout_limit(problem: Problem, tensors: Collection[str] = STRIDES) -> str | None:
    for name, (shape, strides, _) in vars(problem.layouts).items():
        if name not in tensors:
            continue
        steps = (stride for size, stride in zip(shape[:-1], strides, strict=False) if size > 1)
        if 0 in shape or strides[-1] != 1 or any(each % CHUNK_CHANNELS for each in (shape[-1], *steps)):
            return f"{name} is empty, or its heads are not aligned to 8 channels"
        if math.prod(shape[:-2] if name.endswith("cache") else shape) >= 2**31:
            return f"{name} has too many tokens"
    return None if problem.is_aligned else "a tensor is not aligned to 8 channels"


def descale_stride(descale: Layout | None) -> int:
    return descale.strides[0] if descale and math.prod(descale.shape) > 1 else 0


def values(problem: Problem) -> dict[str, int]:
    """A row is one head of one token. A slot is read as 32 bits, which are the first of an int64."""
    layouts = vars(problem.layouts)
    slots, cache = layouts.get("slots"), layouts["k_cache"].shape
    found = {
        "slots_stride": slots.strides[0] * (2 if slots.dtype == "int64" else 1) if slots else 0,
        "first_slot": problem.first_slot,
        "capacity": math.prod(cache[:-2]),
        "page_size": cache[-3],
    }
    for name in "kv":
        heads, dim = layouts[name].shape[1:] if name in layouts else (1, 0)
        found[f"{name}_rows"] = problem.batch * heads if dim else 0
        found[f"{name}_heads"], found[f"{name}_chunks"] = heads, dim // CHUNK_CHANNELS
        found[f"{name}_descale_stride"] = descale_stride(layouts.get(f"{name}_descale"))
    for name, strides in STRIDES.items():
        found.update(zip(strides, layouts[name].byte_strides() if name in layouts else (0, 0, 0), strict=True))
    return found
