"""The kernel that rotates a server's queries and keys, and writes its cache on the way."""

import functools
import math

from jitattn.compiler.recipe import Constant, Parameter, Recipe
from jitattn.core.dtypes import FP8, DType
from jitattn.core.options import Op
from jitattn.core.problem import Problem
from jitattn.core.targets import HOPPER, MMA_SYNC
from jitattn.core.variant import name_of_dtypes
from jitattn.families import scatter
from jitattn.families.cuda import recipes
from jitattn.families.cuda import scatter as cuda_scatter
from jitattn.families.cuda.parameters import divisor
from jitattn.families.family import Family, Serves
from jitattn.runtime.launch import Launch

THREAD_CHANNELS = 2 * scatter.CHUNK_CHANNELS
_THREADS = 256  # with 64, a prefill waits for its CTAs to start
_HEADS = {name: (f"{name}_token_stride", f"{name}_head_stride") for name in ("q", "q_out", "k_out")}
_TABLES = "cos", "sin"
_COUNTS = "q_rows", "q_heads", "rotary_chunks", "slot_count", "first_value_cta", "first_query_cta"
_PARAMETERS = (
    *(Parameter(name, "pointer", "char" if name.endswith("out") else "const char") for name in (*_HEADS, *_TABLES)),
    Parameter("q_descale", "pointer", "const float"),
    *(Parameter(name, "i64") for names in _HEADS.values() for name in names),
    *(Parameter(name, "i64") for name in ("cos_stride", "sin_stride", "q_descale_stride")),
    *(Parameter(name, "i64") for name in ("by_q_heads", "by_group_size")),
    *cuda_scatter.PARAMETERS,
    *(Parameter(name, "i32") for name in (*_COUNTS, "interleaved", "quantises_queries")),
)


@functools.cache
def _recipe(dtype: DType, kv_dtype: DType, arch: str) -> Recipe:
    constants: dict[str, Constant] = {"type": recipes.TYPES[dtype], "kv_type": recipes.TYPES[kv_dtype]}
    constants["threads"], name = _THREADS, name_of_dtypes(dtype, kv_dtype)
    return recipes.plain_recipe("rotate", name, arch, "common/rotate", constants, _PARAMETERS, _THREADS)


def _limit(problem: Problem) -> str | None:
    layouts = problem.layouts
    if layouts.q.shape[2] % THREAD_CHANNELS or layouts.cos.shape[-1] % THREAD_CHANNELS:
        return f"the heads or their rotary parts are not in steps of {THREAD_CHANNELS} channels"
    if layouts.q_out.dtype not in (problem.variant.dtype, problem.variant.kv_dtype):
        return "it quantises queries only beside an fp8 cache"
    return scatter.layout_limit(problem, (*scatter.STRIDES, *_HEADS, *_TABLES))


def _launches(problem: Problem) -> tuple[Launch]:
    layouts, values, variant = vars(problem.layouts), cuda_scatter.values_of(problem), problem.variant
    (tokens, heads, _), kv_heads = layouts["q"].shape, values["k_heads"]
    for name, strides in _HEADS.items():
        values.update(zip(strides, layouts[name].byte_strides()[1:] if name in layouts else (0, 0), strict=True))
    values |= {f"{name}_stride": 2 * layouts[name].strides[-2] for name in _TABLES}
    values |= {
        "q_descale_stride": scatter.descale_stride(layouts.get("q_descale")),
        "by_q_heads": divisor(heads),
        "by_group_size": divisor(heads // kv_heads),
        "q_heads": heads,
        "q_rows": tokens * heads,
        "k_rows": tokens * kv_heads,
        "rotary_chunks": layouts["cos"].shape[-1] // scatter.CHUNK_CHANNELS,
        "slot_count": problem.batch,
        "interleaved": int(problem.rotary_interleaved),
        "quantises_queries": int(layouts["q_out"].dtype == FP8),
    }
    chunks = (values[f"{rows}_rows"] * values[f"{dim}_chunks"] for rows, dim in ("kk", "vv", "qk"))
    key_ctas, value_ctas, query_ctas = (math.ceil(each / (2 * _THREADS)) for each in chunks)
    values |= {"first_value_cta": key_ctas, "first_query_cta": key_ctas + value_ctas}
    grid, arch = (key_ctas + value_ctas + query_ctas, 1, 1), problem.device.arch
    return (Launch(_recipe(variant.dtype, variant.kv_dtype, arch), grid, values, overlaps_predecessor=arch == HOPPER),)


FAMILIES = (
    Family(
        name="cuda/rotate",
        op=Op.ROTATE,
        archs=(HOPPER, *MMA_SYNC),
        serves=Serves(options=frozenset()),
        variant_limit=scatter.dtype_limit,
        limit=_limit,
        recipes=lambda variant, arch: (_recipe(variant.dtype, variant.kv_dtype, arch),),
        steps=_launches,
    ),
)
