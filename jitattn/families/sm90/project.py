"""The kernels that take a few tokens into MLA's latent, and out of it. See docs/design/narrow.md."""

import functools
import math
from typing import NamedTuple

from jitattn.compiler.recipe import Constant, Parameter, Recipe
from jitattn.core.dtypes import HALVES, DType
from jitattn.core.options import Op
from jitattn.core.problem import Problem
from jitattn.core.variant import name_of_dtypes
from jitattn.families.cuda.recipes import TYPES, plain_recipe
from jitattn.families.family import Family, Serves
from jitattn.families.sm90.recipes import ARCH
from jitattn.runtime.launch import Launch

_STRIDES = "x_token", "x_head", "out_token", "out_head", "weights_head", "weights_row"
_PARAMETERS = (
    *(Parameter(name, "pointer", "char" if name == "out" else "const char") for name in ("x", "weights", "out")),
    *(Parameter(f"{name}_stride", "i64") for name in _STRIDES),
    *(Parameter(name, "i32") for name in ("tokens", "inputs")),
)


class Tiling(NamedTuple):
    rows: str  # whether the weights have one for each input, or for each output
    inputs: tuple[int, ...]
    cta_outputs: int
    cta_tokens: int
    threads: int
    shared_kib: int
    ctas_per_sm: int  # beyond so many, cuBLAS is faster, since each CTA reads its weights anew


# vLLM's weights are views of one matrix, which is transposed if it was quantised. So each way needs both layouts.
_TILINGS = (
    Tiling("input", (64, 128, 192), cta_outputs=64, cta_tokens=32, threads=128, shared_kib=40, ctas_per_sm=4),
    Tiling("input", (512,), cta_outputs=32, cta_tokens=16, threads=64, shared_kib=57, ctas_per_sm=2),
    # It needs 8 KiB. But an SM would then keep most of its memory as L1, and attention could not start beside it.
    Tiling("output", (128,), cta_outputs=32, cta_tokens=16, threads=128, shared_kib=24, ctas_per_sm=8),
    Tiling("output", (512,), cta_outputs=32, cta_tokens=16, threads=128, shared_kib=8, ctas_per_sm=4),
)


@functools.cache
def _recipe(tiling: Tiling, dtype: DType) -> Recipe:
    shared_bytes, name = (
        tiling.shared_kib * 1024,
        f"{name_of_dtypes(dtype, dtype)}-d{tiling.inputs[-1]}-by-{tiling.rows}",
    )
    constants: dict[str, Constant] = {
        "type": TYPES[dtype],
        "max_inputs": tiling.inputs[-1],
        "shared_bytes": shared_bytes,
    }
    constants |= {size: getattr(tiling, size) for size in ("cta_outputs", "cta_tokens", "threads")}
    template = f"sm90/project_{tiling.rows}_rows"
    return plain_recipe("project", name, ARCH, template, constants, _PARAMETERS, tiling.threads, shared_bytes)


def _tiling(problem: Problem) -> Tiling | None:
    (_, inputs, outputs), strides, _ = problem.layouts.weights
    rows = "input" if strides[2] == 1 else "output" if strides[1] == 1 else None
    fitting = (each for each in _TILINGS if each.rows == rows and inputs in each.inputs)
    return next((each for each in fitting if outputs % each.cta_outputs == 0), None)


def _strides(problem: Problem, tiling: Tiling) -> tuple[int, ...]:
    x, weights, out = problem.layouts.x, problem.layouts.weights, problem.layouts.out
    return *x.strides[:2], *out.strides[:2], weights.strides[0], weights.strides[1 if tiling.rows == "input" else 2]


def _grid(problem: Problem, tiling: Tiling) -> tuple[int, int, int]:
    tokens, heads, outputs = problem.layouts.out.shape
    return outputs // tiling.cta_outputs, heads, -(-tokens // tiling.cta_tokens)


def _limit(problem: Problem) -> str | None:
    if not (tiling := _tiling(problem)):
        return "it has no kernel for weights of these sizes and strides"
    x, out = problem.layouts.x, problem.layouts.out
    is_dense = x.strides[2] == out.strides[2] == 1
    if not is_dense or not problem.is_aligned or any(each % 8 for each in _strides(problem, tiling)):
        return "a tensor is not aligned to 8 channels"
    if math.prod(_grid(problem, tiling)) > tiling.ctas_per_sm * problem.device.sms:
        return "there are too many tokens or heads"
    return None


def _launches(problem: Problem) -> tuple[Launch]:
    tiling, (tokens, _, inputs) = _tiling(problem), problem.layouts.x.shape
    assert tiling
    values = {f"{name}_stride": 2 * stride for name, stride in zip(_STRIDES, _strides(problem, tiling), strict=True)}
    values |= {"tokens": tokens, "inputs": inputs}
    return (Launch(_recipe(tiling, problem.variant.dtype), _grid(problem, tiling), values, overlaps_predecessor=True),)


FAMILY = Family(
    name="sm90/project",
    op=Op.PROJECT,
    archs={ARCH},
    serves=Serves(options=frozenset({"qv"}), needs=frozenset({"qv"})),
    variant_limit=lambda variant, _: None if variant.dtype in HALVES else "it multiplies only 16-bit numbers",
    limit=_limit,
    recipes=lambda variant, _: [_recipe(each, variant.dtype) for each in _TILINGS],
    steps=_launches,
)
