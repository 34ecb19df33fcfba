"""Decode: a few queries a request, where reading the cache is all that takes time."""

import functools
from dataclasses import asdict, dataclass

from jitattn.compiler.recipe import Parameter, Recipe
from jitattn.core.problem import Problem
from jitattn.core.variant import Variant
from jitattn.families.family import Family
from jitattn.families.sm90 import recipes, stream_k
from jitattn.families.sm90.parameters import by_address
from jitattn.families.sm90.recipes import round_up, row_bytes
from jitattn.runtime.launch import Launch

STEP_KEYS = 16
MOST_SPLITS = 8  # of a request that has CTAs of its own
_SHORT_SPLIT = 512  # with more keys than this for each CTA, uneven work can cost more than stream-K does
_LEAST_SPLIT = 64  # a step for each of its warps
_MOST_TEAMS = 4

# Up to this many query rows a KV head, splitting the keys gains more than the prefill kernel's wide tiles do.
_MOST_ROWS = 64
_SURVEY_BYTES = 1024


@dataclass(frozen=True, slots=True)
class Tiling:
    warps: int
    stages: int
    unit_rows: int


def _step_bytes(variant: Variant) -> int:
    return STEP_KEYS * (row_bytes(variant.head_dim, variant.kv_dtype) + row_bytes(variant.head_dim_v, variant.kv_dtype))


def unit_rows_for(variant: Variant) -> int:
    return 16 if variant.head_dim + 2 * variant.head_dim_v <= 448 else 8


@functools.lru_cache(maxsize=256)
def tiling_for(variant: Variant, balances: bool) -> Tiling:
    """A warp to each scheduler ends a short request soonest, and leaves room for a second CTA."""
    unit_rows = unit_rows_for(variant)
    if _step_bytes(variant) > 12288:
        return Tiling(4, 3, unit_rows)
    return Tiling(8 if balances else 4, 2 if _step_bytes(variant) > 4096 else 3, unit_rows)


def few_tokens(variant: Variant) -> int:
    """The queries of a request that one unit holds."""
    return max(unit_rows_for(variant) // variant.group_size, 1)


def longest_request(problem: Problem) -> int:
    """With num_splits=1, a request's kernel may depend on its variant and its own length, and not on a stated bound."""
    return problem.layouts.q.shape[-3] if problem.num_splits == 1 else problem.max_seqlen_q


def _suits(problem: Problem) -> bool:
    variant = problem.variant
    if problem.num_splits != 1 and problem.max_seqlen_q * variant.group_size <= _MOST_ROWS:
        return True
    # Unpaged calls with num_splits=1 all go to the prefill kernel, or a plain prefill would pay for a second launch.
    may_mix = variant.blocks == "none" and (variant.page_size > 0 or problem.num_splits != 1)
    return may_mix and longest_request(problem) <= few_tokens(variant)


@functools.lru_cache(maxsize=256)
def recipe(variant: Variant, balances: bool) -> Recipe:
    """The stream-K form, which evens out a whole batch's keys, or the one that gives each request CTAs of its own."""
    variant, name = stream_k.generic(variant)
    tiling = tiling_for(variant, balances)
    warp_bytes = max(tiling.stages * _step_bytes(variant), tiling.unit_rows * stream_k.partial_row_bytes(variant))
    return recipes.recipe(
        "decode",
        name if balances else f"{name}-each",
        variant,
        asdict(tiling) | {"step_keys": STEP_KEYS, "most_pieces": MOST_SPLITS, "balances": balances},
        (*by_address("k", "v"), *stream_k.PARAMETERS, Parameter("log2_teams", "i32")),
        threads=32 * tiling.warps,
        shared_bytes=tiling.warps * round_up(warp_bytes, 1024) + _SURVEY_BYTES,
    )


def _partition(problem: Problem, units: int, ctas: int) -> tuple[stream_k.Partition, int]:
    """Also gives the number of units that a CTA serves, each with a team of its warps."""
    if problem.num_splits == 1:
        return stream_k.UNSPLIT, 1
    # A few short requests start and merge fastest with CTAs of their own.
    whole = problem.batch * units
    splits = min(ctas // whole, MOST_SPLITS, problem.max_seqlen_k // _LEAST_SPLIT or 1)
    if splits and problem.max_seqlen_k <= splits * _SHORT_SPLIT:
        return stream_k.Partition(splits, balances=False), 1
    # In a large batch, teams make for fewer and longer splits, and so for fewer pauses between them.
    teams = 1
    while teams < _MOST_TEAMS and units % (2 * teams) == 0 and 16 * whole >= 15 * 2 * teams * ctas:
        teams *= 2
    return stream_k.balanced(ctas, units // teams, problem.batch), teams


def launch(problem: Problem, tokens: int, ctas: int, *, beside_prefill: bool = False) -> Launch:
    variant, unit_rows = problem.variant, unit_rows_for(problem.variant)
    units = stream_k.unit_count(problem, tokens, unit_rows)
    partition, teams = _partition(problem, units, ctas)
    values, scratch_bytes = stream_k.values_for(problem, tokens, unit_rows, partition)
    team = tiling_for(variant, partition.balances).warps // teams
    values.update(least_quota=team, half_gap=3 * team // 2, log2_teams=teams.bit_length() - 1)
    if beside_prefill:
        values["decode_tokens"] = tokens
    grid = partition.grid(units // teams, problem.batch)
    starts_early = teams == 1 and recipes.may_start_early(problem)  # it costs a large batch 1%
    return Launch(recipe(variant, partition.balances), grid, values, scratch_bytes, overlaps_predecessor=starts_early)


FAMILY = Family(
    name="sm90/decode",
    archs={recipes.ARCH},
    serves=recipes.SERVES,
    suits=_suits,
    variant_limit=recipes.softmax_limit,
    limit=recipes.batch_limit,
    recipes=lambda variant, _: (recipe(variant, True), recipe(variant, False)),
    steps=lambda problem: (launch(problem, longest_request(problem), problem.usable_sms),),
)
