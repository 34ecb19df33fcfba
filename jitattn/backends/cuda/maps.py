"""Tensor maps that can clip at the end of a request. templates/cuda/attention/boxes.cuh says how."""

import functools

from jitattn.backends.cuda.templates import PANEL_ROW_BYTES
from jitattn.runtime.kernel import tensor_map
from jitattn.variant import ITEM_BYTES, DType

AXIS_SIZE, _FINE_STRIDE = 2**30, 16


@functools.lru_cache(maxsize=1024)
def clipping_map(
    dtype: DType, mapped: int, columns: int, row_stride: int, mapped_stride: int, box_mapped: int, box_rows: int
) -> bytes:
    """`mapped` counts heads, or a pool's pages. The strides are in bytes. No number of rows or requests is needed."""
    item_bytes = ITEM_BYTES[dtype]
    # The map's own address must stay the tensor's: the copy engine reads there in place of whatever is out of bounds.
    return tensor_map(
        (columns, mapped, AXIS_SIZE, AXIS_SIZE, AXIS_SIZE),
        (mapped_stride, row_stride, _FINE_STRIDE, _FINE_STRIDE * AXIS_SIZE),
        (PANEL_ROW_BYTES // item_bytes, box_mapped, box_rows, 1, 1),
        item_bytes=item_bytes,
    )
