"""Sparse attention: a CTA for each token and tile of heads, which takes all that token's keys."""

import functools

from jitattn.compiler.recipe import Parameter, Recipe
from jitattn.core.dtypes import DTYPES, FP8
from jitattn.core.problem import Problem
from jitattn.core.variant import Variant
from jitattn.families import index_lists
from jitattn.families.triton import recipes
from jitattn.families.triton.arguments import ceil_div, strided, target_of
from jitattn.families.triton.tiles import padded, sparse_tile_for
from jitattn.runtime.launch import Launch

_MAX_ROPE_DIM = 64


def variant_limit(variant: Variant) -> str | None:
    if not 0 <= variant.head_dim - variant.head_dim_v <= _MAX_ROPE_DIM:
        return f"a sparse key has at most {_MAX_ROPE_DIM} channels beyond its value"
    return index_lists.packing_limit(variant)


@functools.lru_cache(maxsize=256)
def recipe(variant: Variant, arch: str) -> Recipe:
    element, tile = DTYPES[variant.dtype].triton_name, sparse_tile_for(variant, arch)
    rope_dim = variant.head_dim - variant.head_dim_v
    parameters = [
        *recipes.strided("q", element),
        *recipes.strided("out", element),
        *(Parameter(name, "pointer", "fp32") for name in ("lse", "max_logits")),
        Parameter("sinks", "pointer", "u8"),
        *(Parameter(name, "i32") for name in ("sink_format", "heads")),
        Parameter("scale", "f32"),
        *index_lists.parameters("u8", "i32"),
    ]
    constants = {
        **variant.switches,
        "head_dim_v": variant.head_dim_v,
        "padded_dim_v": padded(variant.head_dim_v),
        "rope_dim": rope_dim,
        "padded_rope_dim": padded(rope_dim),
        "packed": variant.kv_dtype == FP8,
        "block_rows": tile.rows,
        "block_keys": tile.keys,
        "upcast_once": False,
    }
    return recipes.recipe(f"sparse-{variant.formats}", "sparse", arch, parameters, tile.warps, tile.stages, **constants)


def launches(problem: Problem) -> tuple[Launch]:
    arch, layouts = target_of(problem.device), problem.layouts
    arguments = {
        **strided("q", layouts.q),
        **strided("out", layouts.out),
        **index_lists.values(problem),
        "sink_format": DTYPES[layouts.sinks.dtype].code if layouts.sinks else 0,
        "heads": problem.heads,
        "scale": problem.softmax_scale,
    }
    tiles = ceil_div(problem.heads, sparse_tile_for(problem.variant, arch).rows)
    return (Launch(recipe(problem.variant, arch), (problem.batch * tiles, 1, 1), arguments),)
