"""Attention in plain torch, for every call on every device: SDPA where it fits, and otherwise a loop over tiles.

On a CPU it reads the lengths, and works request by request. Elsewhere it can do without, so a graph can capture it.
"""

import functools

from jitattn.backends.protocol import AppendRunner, Runner
from jitattn.compiler.recipe import Recipe
from jitattn.problem import AppendOperands, AppendProblem, Problem
from jitattn.variant import Variant


def variant_refusal(variant: Variant, arch: str) -> None:
    return None


def refusal(problem: Problem) -> None:
    return None


def append_refusal(problem: AppendProblem) -> None:
    return None


def recipes(variant: Variant, arch: str) -> tuple[Recipe, ...]:
    return ()


append_recipes = recipes


def prepare(problem: Problem) -> Runner:
    from jitattn.backends.torch.attention import attend

    return functools.partial(attend, problem)


def prepare_append(problem: AppendProblem) -> AppendRunner:
    from jitattn.backends.torch.append import append

    return lambda *operands: append(problem, AppendOperands(*operands))
