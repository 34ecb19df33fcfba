"""Which calls get the decode kernel on Hopper."""

from dataclasses import replace

from jitattn.core.problem import Problem
from jitattn.families.cuda import decode
from jitattn.families.cuda.recipes import SERVES, softmax_limit
from jitattn.families.family import Family, up_to
from jitattn.families.sm90 import recipes, wide

_MAX_ROWS, _MAX_WIDE_ROWS = 64, 32


def _suits(problem: Problem) -> bool:
    has_wide_kernel = wide.is_wide(problem.variant) and not wide.FAMILY.refusal(problem)
    return decode.suits(problem, _MAX_WIDE_ROWS if has_wide_kernel else _MAX_ROWS)


FAMILY = Family(
    name="sm90/decode",
    archs={recipes.ARCH},
    serves=replace(SERVES, head_dims=[(up_to(wide.MAX_HEAD_DIM),) * 2]),
    suits=_suits,
    variant_limit=softmax_limit,
    recipes=decode.all_recipes,
    steps=decode.launches,
)
