"""The host's part in the stream-K partition of keys among CTAs, for the decode and the MLA kernel."""

from dataclasses import replace
from typing import NamedTuple

from jitattn.compiler.recipe import Parameter
from jitattn.core.problem import Problem
from jitattn.core.variant import Variant
from jitattn.families.sm90.parameters import NO_LIMIT, Values, by_address, common_values, divisor

_SIZES = ("balances", "least_quota", "half_gap", "units", "units_a_head", "scratch_rows", "expected_rows")
PARAMETERS = (
    *by_address("q", "out"),
    Parameter("partials", "pointer", "void"),
    *(Parameter(name, "i64") for name in ("partial_bytes", "by_shares", "by_units_a_head", "by_group_size")),
    *(Parameter(name, "i32") for name in _SIZES),
)


class Partition(NamedTuple):
    """See templates/cuda/common/stream_k.cuh."""

    shares: int  # of the whole batch if it balances, and otherwise of each request
    balances: bool

    def grid(self, ctas_a_share: int, batch: int) -> tuple[int, int, int]:
        return ctas_a_share, self.shares, 1 if self.balances else batch


UNSPLIT = Partition(1, balances=False)


def balanced(ctas: int, ctas_a_share: int, batch: int) -> Partition:
    shares = max(ctas // ctas_a_share, 1)
    # For a few idle SMs, requests of like lengths are split in fewer places, or in none.
    spare = shares % batch
    return Partition(shares - spare if 16 * spare <= shares else shares, balances=True)


def generic(variant: Variant) -> tuple[Variant, str]:
    """Memory bounds these kernels, so the mask, the group and the pages are left to run time. Also gives a name."""
    return replace(variant, group_size=1, mask="local", page_size=0), variant.formats + variant.tags


def partial_row_bytes(variant: Variant) -> int:
    return 4 * (variant.head_dim_v + 4)


def unit_count(problem: Problem, tokens: int, unit_rows: int) -> int:
    return problem.kv_heads * -(-tokens * problem.variant.group_size // unit_rows)


def values_for(problem: Problem, tokens: int, unit_rows: int, partition: Partition) -> tuple[Values, int]:
    """Sized for requests of `tokens` queries. Also gives the bytes of scratch that their partial rows need."""
    group_size, units = problem.variant.group_size, unit_count(problem, tokens, unit_rows)
    scratch_rows = min(tokens * group_size, unit_rows)
    places = partition.shares * (2 if partition.balances else problem.batch) if partition.shares > 1 else 0
    partial_bytes = places * units * scratch_rows * partial_row_bytes(problem.variant)
    values = common_values(problem, NO_LIMIT)
    values.update(
        balances=partition.balances,
        by_shares=divisor(partition.shares),
        units=units,
        units_a_head=units // problem.kv_heads,
        by_units_a_head=divisor(units // problem.kv_heads),
        by_group_size=divisor(group_size),
        scratch_rows=scratch_rows,
        expected_rows=tokens * group_size,
        partial_bytes=partial_bytes,
    )
    return values, partial_bytes
