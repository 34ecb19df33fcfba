"""The launch that merges a user's states."""

from jitattn.core.problem import Problem
from jitattn.families import states
from jitattn.families.triton import recipes
from jitattn.families.triton.arguments import ceil_div, target_of
from jitattn.runtime.launch import Launch


def launches(problem: Problem) -> tuple[Launch]:
    values, recipe = states.values(problem), recipes.states(problem.variant.dtype, target_of(problem.device))
    return (Launch(recipe, (ceil_div(values["rows"], recipes.STATE_ROWS), 1, 1), values),)
