"""The kernel for MLA over a 16-bit cache, where a request has a quarter of the rows of wgmma's tile or fewer."""

import functools

from jitattn.compiler.recipe import Recipe
from jitattn.core.dtypes import FP8
from jitattn.core.problem import Problem
from jitattn.core.variant import Variant
from jitattn.families.cuda import stream_k
from jitattn.families.cuda.parameters import by_address
from jitattn.families.cuda.recipes import SWIZZLE_BYTES, row_bytes
from jitattn.families.sm90 import recipes
from jitattn.runtime.launch import Launch

TILE_ROWS, _BLOCK_KEYS = 16, 32
_STAGES = 3  # more only lengthen memory's queues, and SMs then finish further apart
_SCORE_AND_BARRIER_BYTES = 28 * 1024


def serves(variant: Variant, tokens: int = 1) -> bool:
    return variant.kv_dtype != FP8 and variant.head_dim_v == 512 and tokens * variant.group_size <= TILE_ROWS


@functools.lru_cache(maxsize=256)
def recipe(variant: Variant) -> Recipe:
    variant, name = stream_k.generic(variant)
    stage_bytes = _BLOCK_KEYS * (row_bytes(variant.head_dim_v, variant.dtype) + SWIZZLE_BYTES)
    return recipes.recipe(
        "mla",
        f"{name}-rows{TILE_ROWS}",
        variant,
        {"tile_rows": TILE_ROWS, "block_keys": _BLOCK_KEYS, "stages": _STAGES},
        (*by_address("k", "v", "qv"), *stream_k.PARAMETERS),
        threads=512,
        shared_bytes=_STAGES * stage_bytes + _SCORE_AND_BARRIER_BYTES,
        template="narrow",
    )


def launch(problem: Problem, partition: stream_k.Partition) -> Launch:
    values, scratch_bytes = stream_k.values_for(problem, problem.max_seqlen_q, TILE_ROWS, partition)
    values.update(min_range_blocks=1, overhead_blocks=1)
    grid = partition.grid(problem.kv_heads, problem.batch)
    return Launch(recipe(problem.variant), grid, values, scratch_bytes, overlaps_predecessor=True)
