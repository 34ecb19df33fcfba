"""The host's part in dealing keys among thread blocks, for the decode and the latent kernel."""

from dataclasses import replace

from jitattn.backends.cuda.parameters import by_address, divisor
from jitattn.compiler.recipe import Parameter
from jitattn.problem import Problem
from jitattn.variant import Variant

_GRID_LIMIT = 65535  # of its second and third axes

PARAMETERS = (
    *by_address("q", "k", "v", "out"),
    Parameter("partials", "pointer", "void"),
    *(Parameter(name, "i64") for name in ("partial_bytes", "by_shares", "by_units_a_head", "by_group_size")),
    *(
        Parameter(name, "i32")
        for name in ("splits", "least_quota", "half_gap", "units", "units_a_head", "scratch_rows")
    ),
)


def generic(variant: Variant) -> tuple[Variant, str]:
    """Memory bounds these kernels, so the mask, the group and the pages are left to run time. Also gives a name."""
    variant = replace(variant, group_size=1, mask="local", page_size=0)
    return variant, variant.name.replace("-g1-local", "")


def partial_row_bytes(variant: Variant) -> int:
    return 4 * (variant.head_dim_v + 4)


def units_a_head(problem: Problem, tokens: int, unit_rows: int) -> int:
    return -(-tokens * problem.variant.group_size // unit_rows)


def grid(problem: Problem, blocks_a_share: int, shares: int) -> tuple[int, int, int]:
    """With no `shares`, each request is one."""
    if shares:
        return blocks_a_share, shares, 1
    return blocks_a_share, min(problem.batch, _GRID_LIMIT), -(-problem.batch // _GRID_LIMIT)


def add_values(values: dict[str, object], problem: Problem, tokens: int, unit_rows: int, shares: int) -> int:
    """Returns the bytes of scratch that the partial rows need."""
    group_size, per_head = problem.variant.group_size, units_a_head(problem, tokens, unit_rows)
    units, scratch_rows = problem.kv_heads * per_head, min(tokens * group_size, unit_rows)
    partial_bytes = 2 * shares * units * scratch_rows * partial_row_bytes(problem.variant) if shares > 1 else 0
    values.update(
        splits=shares > 0,
        by_shares=divisor(shares),
        units=units,
        units_a_head=per_head,
        by_units_a_head=divisor(per_head),
        by_group_size=divisor(group_size),
        scratch_rows=scratch_rows,
        partial_bytes=partial_bytes,
    )
    return partial_bytes
