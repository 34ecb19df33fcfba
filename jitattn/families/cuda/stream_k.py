"""The host's part in the stream-K partition of keys among CTAs, for the decode and the MLA kernel."""

import functools
from dataclasses import replace
from typing import NamedTuple

from jitattn.compiler.recipe import Parameter
from jitattn.core.problem import Problem
from jitattn.core.variant import Mask, Variant
from jitattn.families.cuda.parameters import NO_LIMIT, Values, by_address, common_values, divisor

PARAMETERS = (
    *by_address("q", "out"),
    Parameter("partials", "pointer", "void"),
    *(Parameter(name, "i64") for name in ("partial_bytes", "by_ranges", "by_tiles_per_head", "by_group_size")),
    *(Parameter(name, "i32") for name in ("stream_k", "min_range_blocks", "overhead_blocks", "q_tiles")),
    *(Parameter(name, "i64") for name in ("by_batch", "by_even_splits")),
    *(Parameter(name, "i32") for name in ("even_requests", "tiles_per_head", "scratch_rows", "expected_rows")),
)


class Partition(NamedTuple):
    """See templates/cuda/common/stream_k.cuh."""

    ranges: int  # work ranges of the whole batch under stream-K, and otherwise splits of each request
    is_stream_k: bool

    def grid(self, ctas_per_range: int, batch: int) -> tuple[int, int, int]:
        return ctas_per_range, self.ranges, 1 if self.is_stream_k else batch


UNSPLIT = Partition(1, is_stream_k=False)


def balanced(ctas: int, ctas_per_range: int) -> Partition:
    return Partition(max(ctas // ctas_per_range, 1), is_stream_k=True)


@functools.lru_cache(maxsize=1024)
def _dividing(ranges: int, batch: int) -> Values:
    """Of requests of one length, a range takes so many whole, or each has so many splits, if few SMs then idle."""
    requests, splits = -(-batch // ranges), max(ranges // batch, 1)
    return {
        "by_ranges": divisor(ranges),
        "by_batch": divisor(batch),
        "by_even_splits": divisor(splits),
        "even_requests": requests if 16 * batch * splits >= 15 * ranges * requests else 0,
    }


def generic(variant: Variant, mask: Mask = "local") -> tuple[Variant, str]:
    """Memory bounds these kernels, so the mask, the group and the pages are left to run time. Also gives a name."""
    return replace(variant, group_size=1, mask=mask, page_size=0), variant.formats + variant.tags


def partial_row_bytes(variant: Variant) -> int:
    return 4 * variant.head_dim_v + (128 if variant.qv or variant.indices else 16)


def q_tile_count(problem: Problem, tokens: int, tile_rows: int) -> int:
    return problem.kv_heads * -(-tokens * problem.variant.group_size // tile_rows)


def values_for(problem: Problem, tokens: int, tile_rows: int, partition: Partition) -> tuple[Values, int]:
    """Sized for requests of `tokens` queries. Also gives the bytes of scratch that their partial rows need."""
    group_size, q_tiles = problem.variant.group_size, q_tile_count(problem, tokens, tile_rows)
    scratch_rows = min(tokens * group_size, tile_rows)
    splits = partition.ranges * (2 if partition.is_stream_k else problem.batch) if partition.ranges > 1 else 0
    partial_bytes = splits * q_tiles * scratch_rows * partial_row_bytes(problem.variant)
    values = common_values(problem, NO_LIMIT)
    values.update(
        _dividing(partition.ranges, problem.batch),
        stream_k=partition.is_stream_k,
        q_tiles=q_tiles,
        tiles_per_head=q_tiles // problem.kv_heads,
        by_tiles_per_head=divisor(q_tiles // problem.kv_heads),
        by_group_size=divisor(group_size),
        scratch_rows=scratch_rows,
        expected_rows=tokens * group_size,
        partial_bytes=partial_bytes,
    )
    return values, partial_bytes
