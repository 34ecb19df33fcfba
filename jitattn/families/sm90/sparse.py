"""Sparse attention on the MLA kernel: each token is a request, whose keys are gathered by their indices."""

import functools

from jitattn.compiler.recipe import Constant, Parameter, Recipe
from jitattn.core.packed_keys import PACKINGS, VALUE_DIM
from jitattn.core.problem import Problem
from jitattn.core.variant import Variant
from jitattn.families import index_lists
from jitattn.families.family import SPARSE, Family, Serves
from jitattn.families.sm90 import mla, recipes, stream_k
from jitattn.families.sm90.parameters import divisor
from jitattn.runtime.launch import Launch

_DIVISORS = [(prefix, name) for prefix in index_lists.PREFIXES for name in ("slots_per_page", "tokens_per_length")]
_PARAMETERS = (
    *stream_k.PARAMETERS,
    *index_lists.parameters("const char", "const int"),
    *(Parameter(f"{prefix}by_{name}", "i64") for prefix, name in _DIVISORS),
    Parameter("max_logits", "pointer", "float"),
)
_MAX_SPLIT_WAVES = 8  # with more tokens for each CTA, the last wave loses less than splitting and merging cost


@functools.lru_cache(maxsize=256)
def _recipes(variant: Variant, _: str = "") -> tuple[Recipe, Recipe]:
    generic, name = stream_k.generic(variant, "full")
    constants: dict[str, Constant] = {"rope_dim": variant.head_dim - variant.head_dim_v, "loader": "Loader::gather"}
    return mla.attention_recipe(name, generic, constants, _PARAMETERS), mla.merge_recipe(name, generic, _PARAMETERS)


def _launches(problem: Problem) -> tuple[Launch, ...]:
    q_tiles = stream_k.q_tile_count(problem, 1, mla.TILE_ROWS)
    ranges = max(problem.usable_sms // q_tiles, 1)
    splits = problem.num_splits != 1 and not problem.return_max_logits and problem.batch < _MAX_SPLIT_WAVES * ranges
    partition = stream_k.balanced(problem.usable_sms, q_tiles, problem.batch) if splits else stream_k.UNSPLIT
    lists = index_lists.values(problem)
    lists |= {f"{prefix}by_{name}": divisor(lists[prefix + name]) for prefix, name in _DIVISORS}
    # Unsplit, a CTA stays for many tokens, and loads the next one's keys while it finishes the last.
    grid = partition.grid(q_tiles, min(problem.batch, ranges))
    return mla.launches(problem, *_recipes(problem.variant), partition, grid, lambda values: values.update(lists))


FAMILY = Family(
    name="sm90/sparse",
    archs={recipes.ARCH},
    serves=Serves(options=SPARSE, needs=frozenset({"indices"}), head_dims=[(sorted(PACKINGS), (VALUE_DIM,))]),
    variant_limit=lambda variant, _: index_lists.packing_limit(variant),
    limit=mla.scale_limit,
    recipes=_recipes,
    steps=_launches,
)
