"""Where the kernels of a backward pass keep what they hand each other, as sm90/backward/scratch.cuh reads it."""

from typing import NamedTuple

from jitattn.compiler.recipe import Parameter
from jitattn.core.problem import Layout, Problem
from jitattn.families.cuda.parameters import Values
from jitattn.families.cuda.recipes import round_up
from jitattn.families.sm90.backward_tiling import (
    CHUNK_BYTES,
    CHUNK_SIDE,
    GROUP_KEYS,
    Tiling,
    chunks_across,
    statistics_bytes,
)

TILE_BYTES = 48
_LIST_HEAD_BYTES, _SEMAPHORE_BYTES, _SINK_SUMS_BYTES = 16, 8, 512
_REGIONS = ("key_sums_at", "statistics_at", "semaphores_at", "sink_sums_at", "list_at")  # the sums of dQ come first

PARAMETERS = (Parameter("partials", "pointer", "void"), *(Parameter(name, "i64") for name in _REGIONS))


def count_blocks(tensor: Layout, batch: int, rows: int) -> int:
    """Enough for any lengths, as `BlockNumbers` numbers them."""
    return tensor.shape[0] // rows + batch if len(tensor.shape) == 3 else batch * -(-tensor.shape[1] // rows)


class Scratch(NamedTuple):
    query_blocks: int
    key_groups: int  # that have partial sums
    sink_groups: int  # that have sums for the sinks' gradient
    tiles: int  # at most
    offsets: Values
    size: int


def place(problem: Problem, tiling: Tiling, parts: int) -> Scratch:
    """`parts` is the number of tiles among which the heads of the same keys are divided."""
    variant, layouts, batch = problem.variant, problem.layouts, problem.batch
    blocks = count_blocks(layouts.q, batch, tiling.block_queries)
    all_groups = count_blocks(layouts.k, batch, GROUP_KEYS)
    groups = all_groups if parts > problem.kv_heads else 0
    sink_groups = all_groups if layouts.sinks and not variant.softcap else 0
    tiles = count_blocks(layouts.k, batch, tiling.tile_keys) * parts
    sizes = (
        blocks * problem.heads * tiling.block_queries * tiling.dq_columns // CHUNK_SIDE**2 * CHUNK_BYTES,
        groups * parts * (chunks_across(variant.head_dim) + chunks_across(variant.head_dim_v)) * CHUNK_BYTES,
        blocks * problem.heads * statistics_bytes(variant, tiling),
        blocks * problem.heads * _SEMAPHORE_BYTES,
        sink_groups * problem.heads * _SINK_SUMS_BYTES,
    )
    offsets: Values = {}
    end = 0
    for name, size in zip(_REGIONS, sizes, strict=True):
        offsets[name] = end = round_up(end + size, 128)
    return Scratch(blocks, groups, sink_groups, tiles, offsets, end + _LIST_HEAD_BYTES + tiles * TILE_BYTES)
