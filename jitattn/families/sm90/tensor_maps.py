"""Tensor maps that can clip at the end of a request. templates/cuda/sm90/tma.cuh says how."""

import functools

from jitattn.core.dtypes import ITEM_BYTES, DType
from jitattn.core.problem import Problem
from jitattn.families.cuda.parameters import STRIDES, Values
from jitattn.families.cuda.recipes import SWIZZLE_BYTES
from jitattn.runtime.launch import tensor_map

AXIS_SIZE, _FINE_STRIDE = 2**30, 16


@functools.lru_cache(maxsize=1024)
def clipping_map(
    dtype: DType, mapped: int, columns: int, row_stride: int, mapped_stride: int, box_mapped: int, box_rows: int
) -> bytes:
    """`mapped` counts heads, or a pool's pages. The strides are in bytes. No number of rows or requests is needed."""
    item_bytes = ITEM_BYTES[dtype]
    # The map's own address must stay the tensor's: TMA reads there in place of whatever is out of bounds.
    return tensor_map(
        (columns, mapped, AXIS_SIZE, AXIS_SIZE, AXIS_SIZE),
        (mapped_stride, row_stride, _FINE_STRIDE, _FINE_STRIDE * AXIS_SIZE),
        (SWIZZLE_BYTES // item_bytes, box_mapped, box_rows, 1, 1),
        item_bytes=item_bytes,
    )


def add_key_maps(values: Values, problem: Problem, box_keys: int) -> None:
    variant = problem.variant
    count = AXIS_SIZE if variant.page_size else problem.kv_heads
    for name, columns in (("k", variant.head_dim), ("v", variant.head_dim_v)):
        page, row, head = STRIDES[name]
        strides = values[row], values[page if variant.page_size else head]
        values[name] = clipping_map(variant.kv_dtype, count, columns, *strides, 1, box_keys)
