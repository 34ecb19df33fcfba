"""What MLA, sparse attention and drafts have in common: a kernel on stream-K, and a launch that merges its splits."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias, cast

from jitattn.compiler.recipe import Constant, Parameter, Recipe
from jitattn.core.problem import Problem
from jitattn.core.variant import Variant
from jitattn.families.cuda import stream_k
from jitattn.families.cuda.parameters import Values, divisor
from jitattn.families.sm90 import recipes, swapped, wide
from jitattn.families.sm90.recipes import Loader
from jitattn.families.sm90.tensor_maps import add_key_maps
from jitattn.families.sm90.wide import box_keys
from jitattn.runtime.launch import Launch

_REQUEST_BYTES = 8  # of scratch, for the work ranges that hold its splits
_MERGE_COLUMNS = 512  # that a CTA takes at a time
_MERGED_AT_ONCE = 32  # splits, by eight lanes
_MERGE_PARAMETERS = Parameter("log2_merge_lanes", "i32"), Parameter("by_scratch_rows", "i64")


class Kernels(NamedTuple):
    attention: Recipe
    merge: Recipe


RecipesOf: TypeAlias = Callable[[Variant, Loader], Kernels]


class Loading(NamedTuple):
    """What a way of loading keys adds to the attention kernel's recipe."""

    suffix: str
    constants: Mapping[str, Constant]
    parameters: tuple[Parameter, ...] = ()


def loaders(variant: Variant) -> tuple[Loader, ...]:
    """The first is the fastest. The last also serves left padding, which like a window starts keys inside a box."""
    by_tma = variant.page_size and box_keys(variant) % 8 == 0 and variant.mask != "local"
    return ("paged_tma", "gather") if by_tma else ("gather",)


def all_recipes(variant: Variant, recipes_of: RecipesOf) -> list[Recipe]:
    return list(dict.fromkeys(each for loader in loaders(variant) for each in recipes_of(variant, loader)))


def latent_kernels(
    variant: Variant, name: str, rows: int, parameters: tuple[Parameter, ...], loading: Loading
) -> Kernels:
    name += f"-rows{rows}" * (rows != wide.TILE_ROWS)
    sizes = {"tile_rows": rows, "block_keys": wide.BLOCK_KEYS}
    kernel = swapped if swapped.serves(variant) else wide
    constants, own_parameters = {**loading.constants, **sizes}, (*loading.parameters, *parameters)
    attention = kernel.kernel_recipe("mla", name + loading.suffix, variant, constants, own_parameters)
    return Kernels(attention, merge_recipe(name, variant, sizes, parameters))


def merge_recipe(name: str, variant: Variant, sizes: Mapping[str, int], parameters: tuple[Parameter, ...]) -> Recipe:
    return recipes.recipe("merge", name, variant, sizes, (*parameters, *_MERGE_PARAMETERS), threads=128, shared_bytes=0)


def values_for(problem: Problem, rows: int, partition: stream_k.Partition) -> Values:
    """Starting a split and storing its rows take about 5 us together, and a block of keys from 1 to 2."""
    values, _ = stream_k.values_for(problem, problem.max_seqlen_q, rows, partition)
    if problem.variant.indices:
        values.update(min_range_blocks=2, overhead_blocks=1)
    else:
        blocks = -(-problem.max_seqlen_k // wide.BLOCK_KEYS)
        is_tiny = blocks <= _MERGED_AT_ONCE and blocks * problem.batch <= partition.ranges
        values.update(min_range_blocks=1 if is_tiny else 2, overhead_blocks=2)
    return values


def launches(
    problem: Problem, kernels: Kernels, partition: stream_k.Partition, grid: tuple[int, int, int], values: Values
) -> tuple[Launch, ...]:
    attend = Launch(kernels.attention, grid, values, overlaps_predecessor=True)
    if not partition.is_stream_k:
        return (attend,)
    # A lane merges four splits at a time. More lanes gain nothing once the merge's CTAs fill the GPU.
    ctas = -(-problem.max_seqlen_q * problem.heads * problem.variant.head_dim_v // _MERGE_COLUMNS)  # of each request
    sms, split_requests = problem.usable_sms, min(problem.batch, partition.ranges)
    most = 3 if problem.variant.qv or problem.variant.indices else 5  # more than eight lanes slow MLA's rows down
    log2_lanes = min((min(partition.ranges // 5, 4 * sms // ctas) // problem.batch).bit_length(), most)
    ctas = min(ctas << log2_lanes, 16 * sms // split_requests)
    values.update(log2_merge_lanes=log2_lanes, by_scratch_rows=divisor(cast("int", values["scratch_rows"])))
    scratch_bytes = cast("int", values["partial_bytes"]) + _REQUEST_BYTES * problem.batch
    return attend, attend._replace(
        recipe=kernels.merge, grid=(problem.batch, ctas or 1, 1), scratch_bytes=scratch_bytes
    )


def launches_over_cache(
    problem: Problem, recipes_of: RecipesOf, rows: int, partition: stream_k.Partition, q_tiles: int
) -> tuple[Launch, ...]:
    variant, layouts, values = problem.variant, problem.layouts, values_for(problem, rows, partition)
    loader = loaders(variant)[-1 if layouts.cache_leftpad or 0 in layouts.k.shape else 0]
    if loader != "gather":
        add_key_maps(values, problem, box_keys(variant))
    return launches(problem, recipes_of(variant, loader), partition, partition.grid(q_tiles, problem.batch), values)


def scale_limit(problem: Problem) -> str | None:
    return "its MLA kernel takes no negative softmax_scale" if problem.softmax_scale < 0 else None
