"""The kernel that writes new tokens into a cache and applies the rotary embedding."""

import functools
import math

from jitattn.compiler.recipe import Constant, Parameter, Recipe
from jitattn.core.options import Op
from jitattn.core.problem import Layout, Problem
from jitattn.core.targets import HOPPER, MMA_SYNC
from jitattn.core.variant import Variant
from jitattn.families.cuda import recipes
from jitattn.families.cuda.parameters import Values, divisor
from jitattn.families.family import APPEND, Family, Serves, up_to
from jitattn.families.memo import for_any_sizes
from jitattn.families.strides import stride_names
from jitattn.runtime.launch import Launch

_THREADS, _CHUNK_CHANNELS = 128, 8
_READ, _WRITTEN = ("k", "v", "q"), ("k_cache", "v_cache", "rotated_q")
_STRIDES = stride_names(*_READ, *_WRITTEN)
_INDICES = "cache_seqlens", "cache_batch_idx", "page_table", "cu_seqlens_k_new", "cu_seqlens_q", "rotary_seqlens"
_TABLES = "page_table", "rotary_cos", "rotary_sin"
_PARAMETERS = (
    *(Parameter(name, "pointer", "const char") for name in _READ),
    *(Parameter(name, "pointer", "char") for name in _WRITTEN),
    *(Parameter(name, "pointer", "const int") for name in _INDICES),
    *(Parameter(name, "pointer", "const void") for name in ("rotary_cos", "rotary_sin")),
    Parameter("new_seqlens", "pointer", "int"),
    *(Parameter(name, "i64") for names in _STRIDES.values() for name in names),
    *(Parameter(name, "i64") for name in (*(f"{table}_stride" for table in _TABLES), "by_page_size")),
    *(Parameter(name, "i32") for name in ("batch", "page_size", "kv_heads", "k_rows", "key_ctas", "ctas_per_key")),
    *(Parameter(name, "i32") for name in ("heads", "q_rows", "query_ctas", "ctas_per_query", "queries_advance")),
    *(Parameter(name, "i32") for name in ("rotary_wide", "rotary_pairs", "rotary_interleaved")),
)


@functools.lru_cache(maxsize=256)
def _recipe(variant: Variant, arch: str) -> Recipe:
    constants: dict[str, Constant] = {
        "q_type": recipes.TYPES[variant.dtype],
        "kv_type": recipes.TYPES[variant.kv_dtype],
        "head_dim": variant.head_dim,
        "head_dim_v": variant.head_dim_v,
        "indices": False,
        "threads": _THREADS,
    }
    return recipes.plain_recipe("append", variant.formats, arch, "common/append", constants, _PARAMETERS, _THREADS)


def _sizes(layout: Layout | None, channels: int) -> tuple[int, int, int, int]:
    """A request's rows, the heads, the CTAs of each token, and those of all."""
    if layout is None:
        return 0, 0, 0, 0
    *tokens, heads, _ = layout.shape
    ctas = -(-heads * channels // (_CHUNK_CHANNELS * _THREADS))
    return tokens[-1], heads, ctas, ctas * math.prod(tokens)


@for_any_sizes
def _layer_values(problem: Problem) -> Values:
    variant, layouts, cos = problem.variant, problem.layouts, problem.layouts.rotary_cos
    values: Values = {
        **{f"{name}_stride": table.strides[0] if (table := getattr(layouts, name)) else 0 for name in _TABLES},
        "page_size": variant.page_size,
        "by_page_size": divisor(variant.page_size),
        "queries_advance": variant.mask != "full",  # or else each is rotated at the first new key's position
        "rotary_wide": cos is not None and cos.dtype == "float32",
        "rotary_interleaved": problem.rotary_interleaved,
    }
    for name, strides in _STRIDES.items():
        layout = getattr(layouts, name, None)
        values.update(zip(strides, layout.byte_strides() if layout else (0, 0, 0), strict=True))
    return values


def _launches(problem: Problem) -> tuple[Launch]:
    variant, layouts, cos = problem.variant, problem.layouts, problem.layouts.rotary_cos
    keys, queries = _sizes(layouts.k, variant.head_dim + variant.head_dim_v), _sizes(layouts.q, variant.head_dim)
    values = _layer_values(problem).copy()
    values["k_rows"], values["kv_heads"], values["ctas_per_key"], values["key_ctas"] = keys
    values["q_rows"], values["heads"], values["ctas_per_query"], values["query_ctas"] = queries
    values["batch"], values["rotary_pairs"] = problem.batch, cos.shape[1] if cos else 0
    ctas = max(keys[-1] + queries[-1], -(-problem.batch // _THREADS))  # the first threads also write the new lengths
    arch = problem.device.arch
    return (Launch(_recipe(variant, arch), (ctas, 1, 1), values, overlaps_predecessor=arch == HOPPER),)


FAMILIES = (
    Family(
        name="cuda/append",
        op=Op.APPEND,
        archs=(HOPPER, *MMA_SYNC),
        serves=Serves(options=APPEND, head_dims=[(up_to(512),) * 2], alignment=8),
        recipes=lambda variant, arch: (_recipe(variant, arch),),
        steps=_launches,
    ),
)
