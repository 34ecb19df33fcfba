"""The decode kernel's tiles and recipe."""

from dataclasses import asdict, dataclass

from jitattn.backends.cuda import shares, templates
from jitattn.backends.cuda.parameters import by_address
from jitattn.backends.cuda.templates import round_up, row_bytes
from jitattn.compiler.recipe import Parameter, Recipe
from jitattn.problem import Problem
from jitattn.variant import Variant

STEP_KEYS = 16
MOST_PIECES = 8  # of a request that has thread blocks of its own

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


def tiling_for(variant: Variant, balances: bool) -> Tiling:
    """A warp to each scheduler ends a short request soonest, and leaves room for a second thread block."""
    unit_rows = unit_rows_for(variant)
    if _step_bytes(variant) > 12288:
        return Tiling(4, 3, unit_rows)
    return Tiling(8 if balances else 4, 2 if _step_bytes(variant) > 4096 else 3, unit_rows)


def is_better_than_prefill(problem: Problem) -> bool:
    return problem.num_splits != 1 and problem.max_seqlen_q * problem.variant.group_size <= _MOST_ROWS


def recipe(variant: Variant, balances: bool) -> Recipe:
    """The form that deals a whole batch's keys evenly, or the one that gives each request its own thread blocks."""
    variant, name = shares.generic(variant)
    tiling = tiling_for(variant, balances)
    warp_bytes = max(tiling.stages * _step_bytes(variant), tiling.unit_rows * shares.partial_row_bytes(variant))
    return templates.recipe(
        "decode",
        name if balances else f"{name}-each",
        variant,
        asdict(tiling) | {"step_keys": STEP_KEYS, "most_pieces": MOST_PIECES, "balances": balances},
        (*by_address("k", "v"), *shares.PARAMETERS, Parameter("log2_teams", "i32")),
        threads=32 * tiling.warps,
        shared_bytes=tiling.warps * round_up(warp_bytes, 1024) + _SURVEY_BYTES,
    )
