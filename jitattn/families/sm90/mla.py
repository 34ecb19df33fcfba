"""MLA through `qv`, where all heads share one cache whose values are part of its keys."""

import functools

from jitattn.compiler.recipe import Recipe
from jitattn.core.problem import Problem
from jitattn.core.variant import Variant
from jitattn.families.cuda import stream_k
from jitattn.families.cuda.parameters import by_address
from jitattn.families.cuda.recipes import MAX_REQUESTS
from jitattn.families.family import FLASH_ATTENTION, Family, Serves, up_to
from jitattn.families.sm90 import merged, narrow, recipes, swapped
from jitattn.families.sm90.recipes import Loader
from jitattn.families.sm90.wide import box_keys
from jitattn.runtime.launch import Launch

_PARAMETERS = (*stream_k.PARAMETERS, *by_address("qv"))
_MAX_UNSPLIT_KEYS = 128  # take less time than a merge


@functools.lru_cache(maxsize=256)
def recipes_of(variant: Variant, loader: Loader, rows: int) -> merged.Kernels:
    suffix, constants, keys_and_values = recipes.loading(loader, variant.page_size, box_keys(variant))
    variant, name = stream_k.generic(variant)
    constants |= {"rope_dim": variant.head_dim, "gather_warps": 4, "reads_keys_once": True}
    return merged.latent_kernels(variant, name, rows, _PARAMETERS, merged.Loading(suffix, constants, keys_and_values))


def _batch_limit(problem: Problem) -> str | None:
    return f"with qv, it takes at most {MAX_REQUESTS} requests" if problem.batch > MAX_REQUESTS else None


def _partition(problem: Problem, q_tiles: int) -> stream_k.Partition:
    may_split = problem.num_splits != 1 and problem.max_seqlen_k > _MAX_UNSPLIT_KEYS
    splits = may_split and 8 * q_tiles <= problem.usable_sms  # longer queries fill the device by themselves
    return stream_k.balanced(problem.usable_sms, q_tiles) if splits else stream_k.UNSPLIT


def _launches(problem: Problem) -> tuple[Launch, ...]:
    # With num_splits=1, a token gets the same bits however many others its request has.
    if problem.num_splits != 1 and narrow.serves(problem.variant, problem.max_seqlen_q):
        return (narrow.launch(problem, _partition(problem, problem.kv_heads)),)
    rows = swapped.tile_rows(problem.variant, problem.max_seqlen_q)[0]
    q_tiles = stream_k.q_tile_count(problem, problem.max_seqlen_q, rows)
    partition = _partition(problem, q_tiles)
    return merged.launches_over_cache(problem, functools.partial(recipes_of, rows=rows), rows, partition, q_tiles)


def _recipes(variant: Variant, _: str) -> list[Recipe]:
    found = [narrow.recipe(variant)] if narrow.serves(variant) else []
    for rows in swapped.tile_rows(variant):
        found += merged.all_recipes(variant, functools.partial(recipes_of, rows=rows))
    return found


FAMILY = Family(
    name="sm90/mla",
    archs={recipes.ARCH},
    serves=Serves(options=FLASH_ATTENTION | {"qv"}, needs=frozenset({"qv"}), head_dims=[(up_to(64), (256, 512))]),
    limit=lambda problem: merged.scale_limit(problem) or _batch_limit(problem),
    recipes=_recipes,
    steps=_launches,
)
