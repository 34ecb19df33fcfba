"""What the CUDA and the Triton kernels of a variant with extensions take alike."""

from jitattn.compiler.recipe import Constant, Parameter
from jitattn.problem import EXTRA_TENSORS, BlockGrid, Operands, Problem
from jitattn.variant import Variant

_BLOCK_STRIDES = tuple(f"block_{axis}_stride" for axis in ("batch", "head", "row"))
_BLOCK_GRID = tuple(f"block_{field}" for field in BlockGrid._fields)


def operands(variant: Variant) -> tuple[str, ...]:
    """The names of the tensors that a launch takes, in their order."""
    captured = (f"captured{index}" for index in range(len(variant.hooks.tensors) if variant.hooks else 0))
    return (*Operands._fields, "partials", *(EXTRA_TENSORS if variant.extensions else ()), *captured)


def constants(variant: Variant) -> dict[str, Constant]:
    return {
        "score_mod": variant.modifies_scores,
        "mask_mod": variant.hides_keys,
        "softmax": variant.softmax,
        "block_mask": variant.blocks != "none",
    }


def mask_parameters(variant: Variant, index_type: str, byte_type: str) -> tuple[Parameter, ...]:
    """Those that say where the mask hook need not be asked. The types are spelled in the kernel's language."""
    if variant.blocks == "none":
        return (Parameter("mask_starts", "pointer", index_type),) if variant.hides_keys else ()
    return (
        Parameter("block_states", "pointer", byte_type),
        *(Parameter(name, "i64") for name in _BLOCK_STRIDES),
        *(Parameter(name, "i32") for name in _BLOCK_GRID),
    )


def values(problem: Problem) -> dict[str, int | float]:
    found: dict[str, int | float] = {}
    if problem.variant.hooks:
        from jitattn.backends import captures

        found |= captures.values(problem.variant.hooks, problem.captured, problem.numbers)
    if problem.block_states and problem.block_grid:
        found.update(zip(_BLOCK_STRIDES, problem.block_states.strides, strict=False))
        found.update(zip(_BLOCK_GRID, problem.block_grid, strict=True))
    return found
