"""The kernel that writes tokens to their slots of a server's cache."""

import functools

from jitattn.compiler.recipe import Constant, Parameter, Recipe
from jitattn.core.dtypes import DType
from jitattn.core.options import Op
from jitattn.core.problem import Problem
from jitattn.core.targets import HOPPER, MMA_SYNC
from jitattn.core.variant import name_of_dtypes
from jitattn.families import scatter
from jitattn.families.cuda import recipes
from jitattn.families.cuda.parameters import divisor
from jitattn.families.family import Family, Serves
from jitattn.runtime.launch import Launch

_THREADS, _THREAD_CHUNKS = 128, 2
_DIVISORS = "page_size", "k_heads", "k_chunks", "v_heads", "v_chunks"
PARAMETERS = (
    *(Parameter(name, "pointer", "char" if name.endswith("cache") else "const char") for name in scatter.STRIDES),
    *(Parameter(f"{name}_descale", "pointer", "const float") for name in "kv"),
    Parameter("slots", "pointer", "const int"),
    *(Parameter(name, "i64") for names in scatter.STRIDES.values() for name in names),
    *(Parameter(f"{name}_stride", "i64") for name in ("k_descale", "v_descale", "slots")),
    *(Parameter(f"by_{name}", "i64") for name in _DIVISORS),
    *(Parameter(name, "i32") for name in (*_DIVISORS, "k_rows", "v_rows", "first_slot", "capacity")),
)


@functools.cache
def _recipe(dtype: DType, kv_dtype: DType, arch: str) -> Recipe:
    constants: dict[str, Constant] = {"type": recipes.TYPES[dtype], "kv_type": recipes.TYPES[kv_dtype]}
    constants |= {"threads": _THREADS, "thread_chunks": _THREAD_CHUNKS}
    name = name_of_dtypes(dtype, kv_dtype)
    return recipes.plain_recipe("scatter", name, arch, "common/scatter", constants, PARAMETERS, _THREADS)


def values_of(problem: Problem) -> dict[str, int]:
    values = scatter.values(problem)
    return values | {f"by_{name}": divisor(values[name]) for name in _DIVISORS}


def _launches(problem: Problem) -> tuple[Launch]:
    values, variant, arch = values_of(problem), problem.variant, problem.device.arch
    chunks = max(values[f"{name}_rows"] * values[f"{name}_chunks"] for name in "kv")
    grid = -(-chunks // (_THREADS * _THREAD_CHUNKS)), 1, 1
    return (Launch(_recipe(variant.dtype, variant.kv_dtype, arch), grid, values, overlaps_predecessor=arch == HOPPER),)


FAMILIES = (
    Family(
        name="cuda/scatter",
        op=Op.SCATTER,
        archs=(HOPPER, *MMA_SYNC),
        serves=Serves(options=frozenset()),
        variant_limit=scatter.dtype_limit,
        limit=scatter.layout_limit,
        recipes=lambda variant, arch: (_recipe(variant.dtype, variant.kv_dtype, arch),),
        steps=_launches,
    ),
)
