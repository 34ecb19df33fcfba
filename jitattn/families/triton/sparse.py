"""Sparse attention: a CTA for each token, tile of heads and split of the token's keys."""

import functools

from jitattn.compiler.recipe import Parameter, Recipe
from jitattn.core.dtypes import DTYPES, FP8
from jitattn.core.problem import Problem
from jitattn.core.variant import Variant
from jitattn.families import index_lists
from jitattn.families.triton import recipes, split_kv
from jitattn.families.triton.arguments import ceil_div, strided, target_of
from jitattn.families.triton.tiles import padded, sparse_tile_for
from jitattn.runtime.launch import Launch

_MAX_ROPE_DIM = 64


def variant_limit(variant: Variant) -> str | None:
    if not 0 <= variant.head_dim - variant.head_dim_v <= _MAX_ROPE_DIM:
        return f"a sparse key has at most {_MAX_ROPE_DIM} channels beyond its value"
    return index_lists.packing_limit(variant)


def _results(variant: Variant) -> list[Parameter]:
    return [
        *recipes.strided("out", DTYPES[variant.dtype].triton_name),
        *(Parameter(name, "pointer", "fp32") for name in ("lse", "max_logits")),
        Parameter("sinks", "pointer", "u8"),
        *(Parameter(name, "i32") for name in ("sink_format", "heads")),
        Parameter("partials", "pointer", "fp32", multiple_of_16=True),
        Parameter("splits", "i32"),
    ]


@functools.lru_cache(maxsize=256)
def merge_recipe(variant: Variant, arch: str) -> Recipe:
    return recipes.merge_recipe("sparse_merge", variant, arch, _results(variant), **variant.switches)


@functools.lru_cache(maxsize=256)
def recipe(variant: Variant, arch: str) -> Recipe:
    element, tile = DTYPES[variant.dtype].triton_name, sparse_tile_for(variant, arch)
    rope_dim = variant.head_dim - variant.head_dim_v
    parameters = [
        *recipes.strided("q", element),
        *_results(variant),
        Parameter("min_split_keys", "i32"),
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


def launches(problem: Problem) -> tuple[Launch, ...]:
    variant, arch, layouts = problem.variant, target_of(problem.device), problem.layouts
    tile_rows = sparse_tile_for(variant, arch).rows
    ctas = problem.batch * ceil_div(problem.heads, tile_rows)
    splits, min_split_keys = split_kv.choose(problem, "prefill", ctas, tile_rows)  # as there, one CTA fills an SM
    arguments = {
        **strided("q", layouts.q),
        **strided("out", layouts.out),
        **index_lists.values(problem),
        "sink_format": DTYPES[layouts.sinks.dtype].code if layouts.sinks else 0,
        "heads": problem.heads,
        "splits": splits,
        "min_split_keys": min_split_keys,
        "scale": problem.softmax_scale,
    }
    attend = Launch(recipe(variant, arch), (ctas, splits, 1), arguments)
    if splits == 1:
        return (attend,)
    rows = problem.batch * problem.heads
    scratch_bytes = split_kv.scratch_bytes(problem, rows, splits)
    return attend, Launch(merge_recipe(variant, arch), (rows, 1, 1), arguments, scratch_bytes)
