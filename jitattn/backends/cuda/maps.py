"""Tensor maps that can clip at the end of a request. templates/cuda/attention/boxes.cuh says how."""

import functools

from jitattn.backends.cuda.templates import PANEL_ROW_BYTES
from jitattn.runtime.kernel import tensor_map
from jitattn.variant import ITEM_BYTES, DType

_AXIS_SIZE, _FINE_STRIDE = 2**30, 16


@functools.lru_cache(maxsize=1024)
def clipping_map(
    dtype: DType, heads: int, columns: int, row_stride: int, head_stride: int, box_heads: int, box_rows: int
) -> bytes:
    """The strides are in bytes. Nothing here depends on the number of rows or requests."""
    item_bytes = ITEM_BYTES[dtype]
    # The map's own address must stay the tensor's: the copy engine reads there in place of whatever is out of bounds.
    return tensor_map(
        (columns, heads, _AXIS_SIZE, _AXIS_SIZE, _AXIS_SIZE),
        (head_stride, row_stride, _FINE_STRIDE, _FINE_STRIDE * _AXIS_SIZE),
        (PANEL_ROW_BYTES // item_bytes, box_heads, box_rows, 1, 1),
        item_bytes=item_bytes,
    )
