"""Tensor maps that can clip at the end of a request. templates/cuda/attention/boxes.cuh says how."""

import functools

from jitattn.backends.cuda.parameters import byte_strides
from jitattn.backends.cuda.templates import PANEL_ROW_BYTES
from jitattn.problem import Layout
from jitattn.runtime.kernel import tensor_map
from jitattn.variant import ITEM_BYTES

_AXIS_SIZE, _FINE_STRIDE = 2**30, 16


def clipping_map(layout: Layout, box_heads: int, box_rows: int) -> bytes:
    _, row_stride, head_stride = byte_strides(layout)
    return _described(layout.dtype, layout.shape[-2:], head_stride, row_stride, box_heads, box_rows)


@functools.lru_cache(maxsize=1024)
def _described(
    dtype: str, heads_and_columns: tuple[int, ...], head_stride: int, row_stride: int, box_heads: int, box_rows: int
) -> bytes:
    # The map's own address must stay the tensor's: the copy engine reads there in place of whatever is out of bounds.
    (heads, columns), item_bytes = heads_and_columns, ITEM_BYTES[dtype]  # type: ignore[index]
    return tensor_map(
        (columns, heads, _AXIS_SIZE, _AXIS_SIZE, _AXIS_SIZE),
        (head_stride, row_stride, _FINE_STRIDE, _FINE_STRIDE * _AXIS_SIZE),
        (PANEL_ROW_BYTES // item_bytes, box_heads, box_rows, 1, 1),
        item_bytes=item_bytes,
    )
