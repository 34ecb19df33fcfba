"""Sparse attention on MLA's kernels: each token is a request, whose keys are gathered by their indices."""

import functools

from jitattn.compiler.recipe import Constant, Parameter
from jitattn.core.packed_keys import PACKINGS, VALUE_DIM
from jitattn.core.problem import Problem
from jitattn.core.variant import Variant
from jitattn.families import index_lists
from jitattn.families.cuda import stream_k
from jitattn.families.cuda.parameters import divisor
from jitattn.families.family import SPARSE, Family, Serves
from jitattn.families.sm90 import merged, recipes, swapped, wide
from jitattn.runtime.launch import Launch

_DIVISORS = [(prefix, name) for prefix in index_lists.PREFIXES for name in ("slots_per_page", "tokens_per_length")]
_PARAMETERS = (
    *stream_k.PARAMETERS,
    *index_lists.parameters("const char", "const int"),
    *(Parameter(f"{prefix}by_{name}", "i64") for prefix, name in _DIVISORS),
    Parameter("max_logits", "pointer", "float"),
)
_MAX_SPLIT_WAVES = 8  # behind more, the last one counts for too little
_MERGE_BLOCKS = 3  # what splitting and merging cost a CTA, in the time of so many blocks


@functools.lru_cache(maxsize=256)
def _recipes(variant: Variant, _: str = "") -> merged.Kernels:
    generic, name = stream_k.generic(variant, "full")
    constants: dict[str, Constant] = {"rope_dim": variant.head_dim - variant.head_dim_v, "loader": "Loader::gather"}
    return merged.latent_kernels(
        generic, name, swapped.tile_rows(variant)[0], _PARAMETERS, merged.Loading("", constants)
    )


def _gains_by_splitting(problem: Problem, ranges: int) -> bool:
    """Whole tokens leave CTAs idle in the last wave. Lengths on the device may make any wave as uneven as that."""
    layouts = problem.layouts
    blocks = sum(each.shape[-1] for each in (layouts.indices, layouts.extra_indices) if each) / wide.BLOCK_KEYS
    is_uneven = layouts.topk_length or layouts.extra_topk_length
    idle = 1 if is_uneven else -problem.batch % ranges / ranges
    return problem.batch < _MAX_SPLIT_WAVES * ranges and blocks * idle > _MERGE_BLOCKS


def _launches(problem: Problem) -> tuple[Launch, ...]:
    rows = swapped.tile_rows(problem.variant)[0]
    q_tiles = stream_k.q_tile_count(problem, 1, rows)
    ranges = max(problem.usable_sms // q_tiles, 1)
    splits = problem.num_splits != 1 and not problem.return_max_logits and _gains_by_splitting(problem, ranges)
    partition = stream_k.balanced(problem.usable_sms, q_tiles) if splits else stream_k.UNSPLIT
    lists = index_lists.values(problem)
    lists |= {f"{prefix}by_{name}": divisor(lists[prefix + name]) for prefix, name in _DIVISORS}
    # Unsplit, a CTA stays for many tokens, and loads the next one's keys while it finishes the last.
    grid = partition.grid(q_tiles, min(problem.batch, ranges))
    values = merged.values_for(problem, rows, partition) | lists
    return merged.launches(problem, _recipes(problem.variant), partition, grid, values)


FAMILY = Family(
    name="sm90/sparse",
    archs={recipes.ARCH},
    serves=Serves(options=SPARSE, needs=frozenset({"indices"}), head_dims=[(sorted(PACKINGS), (VALUE_DIM,))]),
    variant_limit=lambda variant, _: index_lists.packing_limit(variant),
    limit=merged.scale_limit,
    recipes=_recipes,
    steps=_launches,
)
