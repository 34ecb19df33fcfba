"""The parameters that all the CUDA kernels take, and their values for a problem."""

import functools
import sys
from typing import TypeAlias

from jitattn.compiler.recipe import Parameter
from jitattn.core.dtypes import DTYPES
from jitattn.core.problem import Problem
from jitattn.families import hook_parameters
from jitattn.families.memo import for_any_sizes
from jitattn.families.strides import stride_names

Values: TypeAlias = dict[str, object]

NO_LIMIT = 2**30

# For each tensor, the names of its strides. Those of the data are in bytes, and the others in elements.
STRIDES = stride_names("q", "qv", "k", "v", "out")
_DESCALES = {name: (f"{name}_batch_stride", f"{name}_head_stride") for name in ("q_descale", "k_descale", "v_descale")}
_OTHER_STRIDES = {
    "page_table": ("page_table_stride",),
    "alibi_slopes": ("alibi_batch_stride", "alibi_head_stride"),
    **_DESCALES,
}
_INDICES = ("cu_seqlens_q", "cu_seqlens_k", "seqused_q", "seqused_k", "page_table", "cache_batch_idx", "cache_leftpad")
_SIZES = ("batch", "q_rows", "k_rows", "group_size", "page_size", "window_left", "window_right", "chunk")

COMMON = (
    *(Parameter(name, "pointer", "const int") for name in _INDICES),
    *(Parameter(name, "i32") for name in (*_SIZES, "decode_tokens", "sink_type")),
    Parameter("lse", "pointer", "float"),
    Parameter("sinks", "pointer", "const void"),
    Parameter("alibi_slopes", "pointer", "const float"),
    Parameter("counters", "counters"),
    Parameter("by_page_size", "i64"),
    Parameter("by_chunk", "i64"),
    *(Parameter(name, "i64") for names in STRIDES.values() for name in names),
    *(
        Parameter(f"{name}_stride", "i64")
        for name in ("page_table", "lse_batch", "lse_head", "alibi_batch", "alibi_head")
    ),
    *(Parameter(name, "f32") for name in ("scale", "softcap", "inverse_softcap")),
)

DESCALES = (
    *(Parameter(name, "pointer", "const float") for name in _DESCALES),
    *(Parameter(name, "i64") for names in _DESCALES.values() for name in names),
)


def by_address(*names: str) -> tuple[Parameter, ...]:
    return tuple(Parameter(name, "pointer", "char" if name == "out" else "const char") for name in names)


@functools.lru_cache(maxsize=1024)
def divisor(by: int) -> int:
    """The code of a `Divisor`. That of 0 gives a quotient of 0."""
    shift = 31 + (by - 1).bit_length()
    return shift << 32 | -(-(1 << shift) // by) if by else 0


@functools.lru_cache(maxsize=256)
def _option_values(group_size: int, page_size: int, left: int, right: int, chunk: int, softcap: float) -> Values:
    """Those that the options give, and zeros for the tensors that a call lacks. `Kernel` interns its names too."""
    return {sys.intern(each.name): 0 for each in (*COMMON, *DESCALES) if each.kind != "pointer"} | {
        "group_size": group_size,
        "page_size": page_size,
        "by_page_size": divisor(page_size),
        "window_left": left if left >= 0 else NO_LIMIT,
        "window_right": right if right >= 0 else NO_LIMIT,
        "chunk": chunk,
        "by_chunk": divisor(chunk),
        "softcap": softcap,
        "inverse_softcap": 1 / softcap if softcap else 0.0,
    }


@for_any_sizes
def layer_values(problem: Problem) -> Values:
    layouts, variant = problem.layouts, problem.variant
    mask = problem.window_left, problem.window_right, problem.attention_chunk
    values = _option_values(variant.group_size, variant.page_size, *mask, problem.softcap).copy()
    for name, layout in vars(layouts).items():
        if name in STRIDES:
            batch, row, head = STRIDES[name]
            values[batch], values[row], values[head] = layout.byte_strides()
        elif name in _OTHER_STRIDES:
            values.update(zip(_OTHER_STRIDES[name], layout.strides, strict=False))
    if layouts.sinks:
        values["sink_type"] = DTYPES[layouts.sinks.dtype].code
    return values


def common_values(problem: Problem, decode_tokens: int, of_layer: Values | None = None) -> Values:
    """Adds the sizes and the scale to a copy of `layer_values`, or of a family's own that include them.

    Requests with more than `decode_tokens` queries are the prefill kernel's.
    """
    layouts, values = problem.layouts, (of_layer or layer_values(problem)).copy()
    values["batch"], values["q_rows"], values["k_rows"] = problem.batch, layouts.q.shape[-3], problem.key_capacity
    values["decode_tokens"], values["scale"] = decode_tokens, problem.softmax_scale
    if lse := layouts.lse:
        values["lse_batch_stride"], values["lse_head_stride"] = (0, *lse.strides)[-3:-1]
    if problem.variant.hooks:
        values.update(hook_parameters.values(problem))
    return values
