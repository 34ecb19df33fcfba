"""MLA through `qv`, where all heads share one cache whose values are part of its keys."""

import functools
import math

from jitattn.compiler.recipe import Recipe
from jitattn.core.dtypes import HALVES
from jitattn.core.problem import Problem
from jitattn.core.variant import Variant
from jitattn.families.family import FLASH_ATTENTION, Family, Serves, up_to
from jitattn.families.sm90 import recipes, stream_k
from jitattn.families.sm90.parameters import by_address
from jitattn.families.sm90.recipes import Loader, row_bytes
from jitattn.families.sm90.tensor_maps import add_key_maps
from jitattn.runtime.launch import Launch

TILE_ROWS = BLOCK_KEYS = 64
_REQUEST_BYTES = 8  # of scratch, for the work ranges that hold its splits
_Q_ROPE_AND_BARRIER_BYTES = 11 * 1024
_PARAMETERS = (*stream_k.PARAMETERS, *by_address("qv"))
_CONSTANTS = {"tile_rows": TILE_ROWS, "block_keys": BLOCK_KEYS}


def box_keys(variant: Variant) -> int:
    return math.gcd(variant.page_size, BLOCK_KEYS)


def loaders(variant: Variant) -> tuple[Loader, ...]:
    """The first is the fastest. The last also serves left padding, which like a window starts keys inside a box."""
    by_tma = variant.page_size and box_keys(variant) % 8 == 0 and variant.mask != "local"
    return ("paged_tma", "gather") if by_tma else ("gather",)


@functools.lru_cache(maxsize=256)
def recipe(variant: Variant, loader: Loader) -> Recipe:
    suffix, constants, keys_and_values = recipes.loading(loader, variant.page_size, box_keys(variant))
    variant, name = stream_k.generic(variant)
    block_bytes = BLOCK_KEYS * sum(row_bytes(size, variant.dtype) for size in (variant.head_dim, variant.head_dim_v))
    constants |= {"gather_warps": 4, "reads_keys_once": True}
    # The QK warpgroup's registers leave room for a quarter of the output. The rest is one wgmma or two.
    constants |= {"qk_group_columns": variant.head_dim_v // 4, "wgmma_columns": 192}
    return recipes.recipe(
        "mla",
        name + suffix,
        variant,
        constants | _CONSTANTS,
        (*keys_and_values, *_PARAMETERS),
        threads=256,
        shared_bytes=3 * block_bytes + _Q_ROPE_AND_BARRIER_BYTES,
    )


@functools.lru_cache(maxsize=256)
def merge_recipe(variant: Variant) -> Recipe:
    variant, name = stream_k.generic(variant)
    threads = variant.head_dim_v // 4
    return recipes.recipe("merge", name, variant, _CONSTANTS, _PARAMETERS, threads=threads, shared_bytes=0)


def _launches(problem: Problem) -> tuple[Launch, ...]:
    variant, layouts, tokens, ctas = problem.variant, problem.layouts, problem.max_seqlen_q, problem.usable_sms
    loader = loaders(variant)[-1 if layouts.cache_leftpad or 0 in layouts.k.shape else 0]
    q_tiles = stream_k.q_tile_count(problem, tokens, TILE_ROWS)
    splits = problem.num_splits != 1 and 8 * q_tiles <= ctas  # longer queries fill the device by themselves
    partition = stream_k.balanced(ctas, q_tiles, problem.batch) if splits else stream_k.UNSPLIT
    values, partial_bytes = stream_k.values_for(problem, tokens, TILE_ROWS, partition)
    values.update(min_range_blocks=2, overhead_blocks=1)
    if loader != "gather":
        add_key_maps(values, problem, box_keys(variant))
    attend = Launch(recipe(variant, loader), partition.grid(q_tiles, problem.batch), values, overlaps_predecessor=True)
    if not splits:
        return (attend,)
    grid = problem.batch, max(min(tokens * problem.heads, 8 * ctas // problem.batch), 1), 1
    scratch_bytes = partial_bytes + _REQUEST_BYTES * problem.batch
    return attend, attend._replace(recipe=merge_recipe(variant), grid=grid, scratch_bytes=scratch_bytes)


def _limit(problem: Problem) -> str | None:
    return "sm90/mla takes no negative softmax_scale" if problem.softmax_scale < 0 else recipes.batch_limit(problem)


FAMILY = Family(
    name="sm90/mla",
    archs={recipes.ARCH},
    serves=Serves(
        options=FLASH_ATTENTION | {"qv"}, needs=frozenset({"qv"}), dtypes=HALVES, head_dims=[(up_to(64), (256, 512))]
    ),
    limit=_limit,
    recipes=lambda variant, _: (*(recipe(variant, loader) for loader in loaders(variant)), merge_recipe(variant)),
    steps=_launches,
)
