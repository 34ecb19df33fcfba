"""MLA through `qv`, where all heads share one cache whose values are part of its keys."""

import functools
import math
from collections.abc import Callable, Mapping

from jitattn.compiler.recipe import Constant, Parameter, Recipe
from jitattn.core.dtypes import FP8
from jitattn.core.problem import Problem
from jitattn.core.variant import Variant
from jitattn.families.family import FLASH_ATTENTION, Family, Serves, up_to
from jitattn.families.sm90 import recipes, stream_k
from jitattn.families.sm90.parameters import Values, by_address
from jitattn.families.sm90.recipes import SWIZZLE_BYTES, Loader, row_bytes
from jitattn.families.sm90.tensor_maps import add_key_maps
from jitattn.runtime.launch import Launch

TILE_ROWS = BLOCK_KEYS = 64
_REQUEST_BYTES = 8  # of scratch, for the work ranges that hold its splits
_Q_ROPE_AND_BARRIER_BYTES = 11 * 1024
_PARAMETERS = (*stream_k.PARAMETERS, *by_address("qv"))
_CONSTANTS = {"tile_rows": TILE_ROWS, "block_keys": BLOCK_KEYS}


def attention_recipe(
    name: str, variant: Variant, constants: Mapping[str, Constant], parameters: tuple[Parameter, ...]
) -> Recipe:
    """This and the next two functions serve sparse attention too."""
    block_bytes = BLOCK_KEYS * (SWIZZLE_BYTES + row_bytes(variant.head_dim_v, variant.out_dtype))
    # The QK warpgroup's registers leave room for a quarter of the output. The rest is one wgmma or two.
    columns = {"qk_group_columns": variant.head_dim_v // 4, "wgmma_columns": 192}
    shared_bytes = 3 * block_bytes + _Q_ROPE_AND_BARRIER_BYTES
    operand = recipes.TYPES["float16" if variant.dtype == FP8 else variant.dtype]  # a quarter of bfloat16's upcast
    constants = {**constants, **columns, **_CONSTANTS, "operand": operand}
    return recipes.recipe("mla", name, variant, constants, parameters, threads=256, shared_bytes=shared_bytes)


def merge_recipe(name: str, variant: Variant, parameters: tuple[Parameter, ...]) -> Recipe:
    threads = variant.head_dim_v // 4
    return recipes.recipe("merge", name, variant, _CONSTANTS, parameters, threads=threads, shared_bytes=0)


def launches(
    problem: Problem,
    attention: Recipe,
    merge: Recipe,
    partition: stream_k.Partition,
    grid: tuple[int, int, int],
    add_values: Callable[[Values], object],
) -> tuple[Launch, ...]:
    values, partial_bytes = stream_k.values_for(problem, problem.max_seqlen_q, TILE_ROWS, partition)
    values.update(min_range_blocks=2, overhead_blocks=1)
    add_values(values)
    attend = Launch(attention, grid, values, overlaps_predecessor=True)
    if not partition.is_stream_k:
        return (attend,)
    grid = problem.batch, max(min(problem.max_seqlen_q * problem.heads, 8 * problem.usable_sms // problem.batch), 1), 1
    scratch_bytes = partial_bytes + _REQUEST_BYTES * problem.batch
    return attend, attend._replace(recipe=merge, grid=grid, scratch_bytes=scratch_bytes)


def box_keys(variant: Variant) -> int:
    return math.gcd(variant.page_size, BLOCK_KEYS)


def loaders(variant: Variant) -> tuple[Loader, ...]:
    """The first is the fastest. The last also serves left padding, which like a window starts keys inside a box."""
    by_tma = variant.page_size and box_keys(variant) % 8 == 0 and variant.mask != "local" and variant.kv_dtype != FP8
    return ("paged_tma", "gather") if by_tma else ("gather",)


@functools.lru_cache(maxsize=256)
def recipe(variant: Variant, loader: Loader) -> Recipe:
    suffix, constants, keys_and_values = recipes.loading(loader, variant.page_size, box_keys(variant))
    variant, name = stream_k.generic(variant)
    constants |= {"rope_dim": variant.head_dim, "gather_warps": 4, "reads_keys_once": True}
    return attention_recipe(name + suffix, variant, constants, (*keys_and_values, *_PARAMETERS))


@functools.lru_cache(maxsize=256)
def _merge(variant: Variant) -> Recipe:
    variant, name = stream_k.generic(variant)
    return merge_recipe(name, variant, _PARAMETERS)


def _launches(problem: Problem) -> tuple[Launch, ...]:
    variant, layouts, ctas = problem.variant, problem.layouts, problem.usable_sms
    loader = loaders(variant)[-1 if layouts.cache_leftpad or 0 in layouts.k.shape else 0]
    q_tiles = stream_k.q_tile_count(problem, problem.max_seqlen_q, TILE_ROWS)
    splits = problem.num_splits != 1 and 8 * q_tiles <= ctas  # longer queries fill the device by themselves
    partition = stream_k.balanced(ctas, q_tiles, problem.batch) if splits else stream_k.UNSPLIT

    def add_maps(values: Values) -> None:
        if loader != "gather":
            add_key_maps(values, problem, box_keys(variant))

    grid = partition.grid(q_tiles, problem.batch)
    return launches(problem, recipe(variant, loader), _merge(variant), partition, grid, add_maps)


def scale_limit(problem: Problem) -> str | None:
    return "its MLA kernel takes no negative softmax_scale" if problem.softmax_scale < 0 else None


FAMILY = Family(
    name="sm90/mla",
    archs={recipes.ARCH},
    serves=Serves(options=FLASH_ATTENTION | {"qv"}, needs=frozenset({"qv"}), head_dims=[(up_to(64), (256, 512))]),
    limit=lambda problem: scale_limit(problem) or recipes.batch_limit(problem),
    recipes=lambda variant, _: (*(recipe(variant, loader) for loader in loaders(variant)), _merge(variant)),
    steps=_launches,
)
