"""The arguments that templates/triton/layout.py reads, which all the kernels share."""

from collections.abc import Mapping
from typing import TypeAlias

from jitattn.core import dropout
from jitattn.core.dtypes import DTYPES
from jitattn.core.problem import Device, Layout, Problem

Values: TypeAlias = Mapping[str, int | float]


def target_of(device: Device) -> str:
    """The interpreter runs the oldest target's kernels, which use no special instruction."""
    return device.arch or "sm_80"


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def strided(name: str, layout: Layout | None) -> Values:
    batch, token, head = layout.byte_strides() if layout else (0, 0, 0)
    return {f"{name}_batch_stride": batch, f"{name}_token_stride": token, f"{name}_head_stride": head}


def per_head(name: str, layout: Layout | None) -> Values:
    batch_stride, head_stride = layout.strides if layout else (0, 0)
    return {f"{name}_batch_stride": batch_stride, f"{name}_head_stride": head_stride}


def scoring(problem: Problem) -> Values:
    """All from the dot products to the LSE, for the forward and the backward pass alike."""
    layouts = problem.layouts
    lse_batch, lse_head, lse_token = (0, *layouts.lse.strides)[-3:] if layouts.lse else (0, 0, 0)
    return {
        **per_head("alibi_slopes", layouts.alibi_slopes),
        "lse_batch_stride": 4 * lse_batch,
        "lse_token_stride": 4 * lse_token,
        "lse_head_stride": 4 * lse_head,
        "sink_format": DTYPES[layouts.sinks.dtype].code if layouts.sinks else 0,
        "scale": problem.softmax_scale,
        "softcap": problem.softcap,
        "window_left": problem.window_left,
        "window_right": problem.window_right,
        "chunk": problem.attention_chunk,
        "dropout_threshold": dropout.threshold(problem.dropout_p),
        "dropout_scale": dropout.scale(problem.dropout_p),
    }


def paging(page_table: Layout | None, page_size: int) -> Values:
    """Division is slow on a GPU. For every slot below 2^31, `slot * multiplier >> 31 >> shift` is the quotient."""
    shift = (page_size - 1).bit_length()
    return {
        "page_table_stride": page_table.strides[0] if page_table else 0,
        "page_size": page_size,
        "page_multiplier": ceil_div(1 << 31 << shift, page_size or 1),
        "page_shift": shift,
    }


def count_tiles(layout: Layout, batch: int, group: int, tile_rows: int) -> tuple[int, int]:
    """The tiles of a batch, and those of each request. That is 0 if packing the requests' tiles takes fewer."""
    each = ceil_div(layout.shape[-3] * group, tile_rows)
    if len(layout.shape) == 3 and (packed := layout.shape[0] * group // tile_rows + batch) < batch * each:
        return packed, 0
    return batch * each, each
