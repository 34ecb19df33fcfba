"""The host's part in dealing keys among thread blocks, for the decode and the latent kernel."""

from dataclasses import replace
from typing import NamedTuple

from jitattn.backends.cuda.parameters import NO_LIMIT, Values, by_address, common_values, divisor
from jitattn.compiler.recipe import Parameter
from jitattn.problem import Problem
from jitattn.variant import Variant

MOST_REQUESTS = 65535  # the limit of a grid's third axis

_SIZES = ("balances", "least_quota", "half_gap", "units", "units_a_head", "scratch_rows", "expected_rows")
PARAMETERS = (
    *by_address("q", "out"),
    Parameter("partials", "pointer", "void"),
    *(Parameter(name, "i64") for name in ("partial_bytes", "by_shares", "by_units_a_head", "by_group_size")),
    *(Parameter(name, "i32") for name in _SIZES),
)


class Deal(NamedTuple):
    """See templates/cuda/attention/shares.cuh."""

    shares: int  # of the whole batch if it balances, and otherwise of each request
    balances: bool

    def grid(self, blocks_a_share: int, batch: int) -> tuple[int, int, int]:
        return blocks_a_share, self.shares, 1 if self.balances else batch


UNSPLIT = Deal(1, balances=False)


def balanced(blocks: int, blocks_a_share: int, batch: int) -> Deal:
    shares = max(blocks // blocks_a_share, 1)
    # For a few idle multiprocessors, requests of like lengths are cut in fewer places, or in none.
    spare = shares % batch
    return Deal(shares - spare if 16 * spare <= shares else shares, balances=True)


def generic(variant: Variant) -> tuple[Variant, str]:
    """Memory bounds these kernels, so the mask, the group and the pages are left to run time. Also gives a name."""
    variant = replace(variant, group_size=1, mask="local", page_size=0)
    return variant, variant.name.replace("-g1-local", "")


def partial_row_bytes(variant: Variant) -> int:
    return 4 * (variant.head_dim_v + 4)


def unit_count(problem: Problem, tokens: int, unit_rows: int) -> int:
    return problem.kv_heads * -(-tokens * problem.variant.group_size // unit_rows)


def values_for(problem: Problem, tokens: int, unit_rows: int, deal: Deal) -> tuple[Values, int]:
    """Sized for requests of `tokens` queries. Also gives the bytes of scratch that their partial rows need."""
    group_size, units = problem.variant.group_size, unit_count(problem, tokens, unit_rows)
    scratch_rows = min(tokens * group_size, unit_rows)
    places = deal.shares * (2 if deal.balances else problem.batch) if deal.shares > 1 else 0
    partial_bytes = places * units * scratch_rows * partial_row_bytes(problem.variant)
    values = common_values(problem, NO_LIMIT)
    values.update(
        balances=deal.balances,
        by_shares=divisor(deal.shares),
        units=units,
        units_a_head=units // problem.kv_heads,
        by_units_a_head=divisor(units // problem.kv_heads),
        by_group_size=divisor(group_size),
        scratch_rows=scratch_rows,
        expected_rows=tokens * group_size,
        partial_bytes=partial_bytes,
    )
    return values, partial_bytes
