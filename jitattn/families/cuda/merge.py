"""The kernel that merges a user's states."""

import functools

from jitattn.compiler.recipe import Constant, Parameter, Recipe
from jitattn.core.dtypes import DTYPES, HALVES, DType
from jitattn.core.options import Op
from jitattn.core.problem import Problem
from jitattn.core.targets import HOPPER, MMA_SYNC
from jitattn.families import states
from jitattn.families.cuda import recipes
from jitattn.families.family import Family, Serves
from jitattn.runtime.launch import Launch

_THREADS, _ROW_LANES = 128, 16
_PARAMETERS = (
    *(Parameter(name, "pointer", "char" if name.endswith("out") else "const char") for name in states.STRIDES),
    *(Parameter(name, "i64") for names in states.STRIDES.values() for name in names),
    Parameter("mask", "pointer", "const char"),
    Parameter("mask_stride", "i64"),
    *(Parameter(name, "i32") for name in ("count", "rows", "heads", "vectors")),
)


@functools.cache
def _recipe(dtype: DType, arch: str) -> Recipe:
    constants: dict[str, Constant] = {"type": recipes.TYPES[dtype], "threads": _THREADS, "row_lanes": _ROW_LANES}
    name = DTYPES[dtype].short_name
    return recipes.plain_recipe("states", name, arch, "common/states", constants, _PARAMETERS, _THREADS)


def _launches(problem: Problem) -> tuple[Launch]:
    values = states.values(problem)
    grid = -(-values["rows"] * _ROW_LANES // _THREADS), 1, 1
    return (Launch(_recipe(problem.variant.dtype, problem.device.arch), grid, values),)


FAMILIES = (
    Family(
        name="cuda/merge",
        op=Op.MERGE,
        archs=(HOPPER, *MMA_SYNC),
        serves=Serves(options=frozenset(), dtypes=HALVES),
        limit=states.layout_limit,
        recipes=lambda variant, arch: (_recipe(variant.dtype, arch),),
        steps=_launches,
    ),
)
