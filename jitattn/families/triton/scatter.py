"""The launch that writes tokens to their slots of a server's cache."""

from jitattn.core.problem import Problem
from jitattn.families import scatter
from jitattn.families.triton import recipes
from jitattn.families.triton.arguments import ceil_div, target_of
from jitattn.runtime.launch import Launch


def launches(problem: Problem) -> tuple[Launch]:
    values, variant = scatter.values(problem), problem.variant
    recipe = recipes.scatter(variant.dtype, variant.kv_dtype, target_of(problem.device))
    return (Launch(recipe, (ceil_div(max(values["k_rows"], values["v_rows"]), recipes.SCATTER_ROWS), 1, 1), values),)
