"""Tensor maps that can clip at the end of a request. templates/cuda/sm90/tma.cuh says how."""

import functools

from jitattn.core.dtypes import ITEM_BYTES, DType
from jitattn.core.problem import Problem
from jitattn.families.cuda.parameters import STRIDES, Values
from jitattn.families.cuda.recipes import SWIZZLE_BYTES, round_up
from jitattn.runtime.launch import tensor_map

AXIS_SIZE, _FINE_STRIDE = 2**30, 16
_STEP_BYTES = 32  # that a product reads of a row at a time


@functools.lru_cache(maxsize=1024)
def clipping_map(
    dtype: DType,
    mapped: int,
    columns: int,
    row_stride: int,
    mapped_stride: int,
    box_mapped: int,
    box_rows: int,
    box_bytes: int = SWIZZLE_BYTES,
) -> bytes:
    """`mapped` counts heads, or a pool's pages. The strides are in bytes. No number of rows or requests is needed."""
    item_bytes = ITEM_BYTES[dtype]
    # The map's own address must stay the tensor's: TMA reads there in place of whatever is out of bounds.
    return tensor_map(
        (columns, mapped, AXIS_SIZE, AXIS_SIZE, AXIS_SIZE),
        (mapped_stride, row_stride, _FINE_STRIDE, _FINE_STRIDE * AXIS_SIZE),
        (box_bytes // item_bytes, box_mapped, box_rows, 1, 1),
        item_bytes=item_bytes,
    )


def tail_bytes(columns: int, dtype: DType) -> int:
    """The width of a box that brings all that the products read of a row's last subtile."""
    return round_up(columns * ITEM_BYTES[dtype], _STEP_BYTES) % SWIZZLE_BYTES or SWIZZLE_BYTES


def add_key_maps(values: Values, problem: Problem, box_keys: int, tail_boxes: bool = False) -> None:
    variant = problem.variant
    count = AXIS_SIZE if variant.page_size else problem.kv_heads
    for name, columns in (("k", variant.head_dim), ("v", variant.head_dim_v)):
        page, row, head = STRIDES[name]
        strides = values[row], values[page if variant.page_size else head]
        values[name] = clipping_map(variant.kv_dtype, count, columns, *strides, 1, box_keys)
        if tail_boxes:
            width = tail_bytes(columns, variant.kv_dtype)
            values[f"{name}_tail"] = clipping_map(variant.kv_dtype, count, columns, *strides, 1, box_keys, width)
