"""MLA through `qv`, where all heads share one cache whose values are part of its keys."""

import functools
import itertools

from jitattn.compiler.recipe import Recipe
from jitattn.core.problem import Problem
from jitattn.core.variant import Variant
from jitattn.families.cuda import stream_k
from jitattn.families.cuda.parameters import by_address
from jitattn.families.cuda.recipes import MAX_REQUESTS
from jitattn.families.family import FLASH_ATTENTION, Family, Serves, up_to
from jitattn.families.sm90 import merged, recipes, swapped
from jitattn.families.sm90.recipes import Loader
from jitattn.families.sm90.tensor_maps import add_key_maps
from jitattn.families.sm90.wide import box_keys
from jitattn.runtime.launch import Launch

_PARAMETERS = (*stream_k.PARAMETERS, *by_address("qv"))


def loaders(variant: Variant) -> tuple[Loader, ...]:
    """The first is the fastest. The last also serves left padding, which like a window starts keys inside a box."""
    by_tma = variant.page_size and box_keys(variant) % 8 == 0 and variant.mask != "local"
    return ("paged_tma", "gather") if by_tma else ("gather",)


@functools.lru_cache(maxsize=256)
def recipes_of(variant: Variant, loader: Loader, rows: int) -> merged.Kernels:
    suffix, constants, keys_and_values = recipes.loading(loader, variant.page_size, box_keys(variant))
    variant, name = stream_k.generic(variant)
    constants |= {"rope_dim": variant.head_dim, "gather_warps": 4, "reads_keys_once": True}
    return merged.latent_kernels(variant, name, rows, _PARAMETERS, merged.Loading(suffix, constants, keys_and_values))


def _all_recipes(variant: Variant, _: str) -> list[Recipe]:
    forms = itertools.product(loaders(variant), swapped.tile_rows(variant))
    return list(dict.fromkeys(each for form in forms for each in recipes_of(variant, *form)))


def _batch_limit(problem: Problem) -> str | None:
    return f"with qv, it takes at most {MAX_REQUESTS} requests" if problem.batch > MAX_REQUESTS else None


def _launches(problem: Problem) -> tuple[Launch, ...]:
    variant, layouts, ctas = problem.variant, problem.layouts, problem.usable_sms
    loader = loaders(variant)[-1 if layouts.cache_leftpad or 0 in layouts.k.shape else 0]
    rows = swapped.tile_rows(variant, problem.max_seqlen_q)[0]
    q_tiles = stream_k.q_tile_count(problem, problem.max_seqlen_q, rows)
    splits = problem.num_splits != 1 and 8 * q_tiles <= ctas  # longer queries fill the device by themselves
    partition = stream_k.balanced(ctas, q_tiles, problem.batch) if splits else stream_k.UNSPLIT
    values = merged.values_for(problem, rows, partition)
    if loader != "gather":
        add_key_maps(values, problem, box_keys(variant))
    grid = partition.grid(q_tiles, problem.batch)
    return merged.launches(problem, recipes_of(variant, loader, rows), partition, grid, values)


FAMILY = Family(
    name="sm90/mla",
    archs={recipes.ARCH},
    serves=Serves(options=FLASH_ATTENTION | {"qv"}, needs=frozenset({"qv"}), head_dims=[(up_to(64), (256, 512))]),
    limit=lambda problem: merged.scale_limit(problem) or _batch_limit(problem),
    recipes=_all_recipes,
    steps=_launches,
)
