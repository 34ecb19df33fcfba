"""The parameters that all the CUDA kernels take, and their values for a problem."""

import functools
from typing import TypeAlias

from jitattn.compiler.recipe import Parameter
from jitattn.core.dtypes import DTYPES, FP8
from jitattn.core.problem import Problem
from jitattn.families import hook_parameters

Values: TypeAlias = dict[str, object]

NO_LIMIT = 2**30

# For each tensor, the names of its strides. Those of the data are in bytes, and the others in elements.
STRIDES = {
    name: tuple(f"{name}_{axis}_stride" for axis in ("batch", "row", "head")) for name in ("q", "qv", "k", "v", "out")
}
_DESCALES = {name: (f"{name}_batch_stride", f"{name}_head_stride") for name in ("q_descale", "k_descale", "v_descale")}
_OTHER_STRIDES = ("page_table_stride", "lse_batch_stride", "lse_head_stride", "alibi_batch_stride", "alibi_head_stride")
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
    *(Parameter(name, "i64") for names in (*STRIDES.values(), _OTHER_STRIDES) for name in names),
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


def common_values(problem: Problem, decode_tokens: int) -> Values:
    """Requests with more than `decode_tokens` queries are the prefill kernel's."""
    layouts, page_size = problem.layouts, problem.variant.page_size
    table, lse = layouts.page_table, layouts.lse
    alibi_strides = layouts.alibi_slopes.strides if layouts.alibi_slopes else (0, 0)
    values: Values = {
        "batch": problem.batch,
        "q_rows": layouts.q.shape[-3],
        "k_rows": problem.key_capacity,
        "group_size": problem.variant.group_size,
        "page_size": page_size,
        "by_page_size": divisor(page_size),
        "window_left": problem.window_left if problem.window_left >= 0 else NO_LIMIT,
        "window_right": problem.window_right if problem.window_right >= 0 else NO_LIMIT,
        "chunk": problem.attention_chunk,
        "by_chunk": divisor(problem.attention_chunk),
        "decode_tokens": decode_tokens,
        "sink_type": DTYPES[layouts.sinks.dtype].code if layouts.sinks else 0,
        "page_table_stride": table.strides[0] if table else 0,
        "lse_batch_stride": lse.strides[0] if lse and len(lse.shape) == 3 else 0,
        "lse_head_stride": lse.strides[-2] if lse else 0,
        "alibi_batch_stride": alibi_strides[0],
        "alibi_head_stride": alibi_strides[1],
        "scale": problem.softmax_scale,
        "softcap": problem.softcap,
        "inverse_softcap": 1 / problem.softcap if problem.softcap else 0.0,
    }
    for name, (batch, row, head) in STRIDES.items():
        layout = getattr(layouts, name)
        values[batch], values[row], values[head] = layout.byte_strides() if layout else (0, 0, 0)
    if problem.variant.kv_dtype == FP8:
        for name, (batch, head) in _DESCALES.items():
            layout = getattr(layouts, name)
            values[batch], values[head] = layout.strides if layout else (0, 0)
    if problem.variant.hooks:
        values.update(hook_parameters.values(problem))
    return values
