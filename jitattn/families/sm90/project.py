"""The kernels that take a few tokens into MLA's latent, and out of it. See docs/design/narrow.md."""

import functools
import math
from typing import NamedTuple, cast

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


def _launch_or_refusal(problem: Problem) -> Launch | str:
    if not (tiling := _tiling(problem)):
        return "it has no kernel for weights of these sizes and strides"
    x, weights, out = problem.layouts.x, problem.layouts.weights, problem.layouts.out
    strides = *x.strides[:2], *out.strides[:2], weights.strides[0], weights.strides[1 if tiling.rows == "input" else 2]
    if x.strides[2] != 1 or out.strides[2] != 1 or not problem.is_aligned or any(each % 8 for each in strides):
        return "a tensor is not aligned to 8 channels"
    tokens, heads, outputs = out.shape
    grid = outputs // tiling.cta_outputs, heads, -(-tokens // tiling.cta_tokens)
    if math.prod(grid) > tiling.ctas_per_sm * problem.device.sms:
        return "there are too many tokens or heads"
    values = {f"{name}_stride": 2 * stride for name, stride in zip(_STRIDES, strides, strict=True)}
    values |= {"tokens": tokens, "inputs": x.shape[2]}
    return Launch(_recipe(tiling, problem.variant.dtype), grid, values, overlaps_predecessor=True)


def _limit(problem: Problem) -> str | None:
    return found if isinstance(found := _launch_or_refusal(problem), str) else None


FAMILY = Family(
    name="sm90/project",
    op=Op.PROJECT,
    archs={ARCH},
    serves=Serves(options=frozenset({"qv"}), needs=frozenset({"qv"})),
    variant_limit=lambda variant, _: None if variant.dtype in HALVES else "it multiplies only 16-bit numbers",
    limit=_limit,
    recipes=lambda variant, _: [_recipe(each, variant.dtype) for each in _TILINGS],
    steps=lambda problem: (cast("Launch", _launch_or_refusal(problem)),),
)
