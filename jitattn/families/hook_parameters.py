"""The parameters that hooks and block masks add to a kernel, in CUDA and in Triton alike."""

from jitattn.compiler.recipe import Parameter
from jitattn.core.problem import BlockGrid, Problem
from jitattn.core.variant import Variant

_BLOCK_STRIDES = tuple(f"block_{axis}_stride" for axis in ("batch", "head", "row"))
_BLOCK_GRID = tuple(f"block_{field}" for field in BlockGrid._fields)


def of_masks(variant: Variant, index_type: str, byte_type: str) -> tuple[Parameter, ...]:
    """Those that say where the mask hook need not be asked. The types are spelled in the kernel's language."""
    if variant.blocks == "none":
        return (Parameter("mask_starts", "pointer", index_type),) if "mask_mod" in variant.options else ()
    return (
        Parameter("block_states", "pointer", byte_type),
        *(Parameter(name, "i64") for name in _BLOCK_STRIDES),
        *(Parameter(name, "i32") for name in _BLOCK_GRID),
    )


def values(problem: Problem) -> dict[str, int | float]:
    if not (hooks := problem.variant.hooks):
        return {}
    from jitattn.hooks.codegen import captures

    captured = [getattr(problem.layouts, f"captured{index}") for index in range(len(hooks.tensors))]
    found = captures.values(hooks, captured, problem.numbers)
    if problem.block_grid:
        found.update(zip(_BLOCK_STRIDES, problem.layouts.block_states.strides, strict=False))
        found.update(zip(_BLOCK_GRID, problem.block_grid, strict=True))
    return found
