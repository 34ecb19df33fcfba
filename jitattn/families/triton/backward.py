"""The backward pass: a kernel for dQ, and then one for dK and dV. Neither adds in memory, so it is deterministic."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

from jitattn.compiler.recipe import Constant, Parameter, Recipe
from jitattn.core.problem import Problem
from jitattn.core.variant import Variant
from jitattn.families import hook_parameters
from jitattn.families.triton import recipes, split_kv
from jitattn.families.triton.arguments import count_tiles, scoring, strided, target_of
from jitattn.families.triton.recipes import indices, scalars
from jitattn.families.triton.tiles import Tile, backward_tiles_for, has_mma_sync
from jitattn.runtime.launch import Launch

# Under a causal mask the longest tile takes twice the mean, so fewer CTAs than these leave SMs idle.
_CTAS_PER_SM = 3

_SCRATCH = (
    Parameter("partials", "pointer", "fp32", multiple_of_16=True),
    Parameter("statistics_bytes", "i64", multiple_of_16=True),
)


def variant_limit(variant: Variant) -> str | None:
    if variant.hooks:
        from jitattn.hooks.ir.derivative import derivative

        try:
            derivative(variant.hooks)
        except ValueError as error:
            return f"the derivative of score_mod is too large for a kernel: {error}"
    return None


def _tokens(variant: Variant, *names: str) -> list[Parameter]:
    return recipes.tokens(variant, variant.dtype, *names)


def _recipe(
    entry: str, gives: str, variant: Variant, arch: str, tile: Tile, own: Sequence[Parameter], **more: Constant
) -> Recipe:
    parameters = [
        *_tokens(variant, "q", "k", "v", "dout"),
        *own,
        *recipes.strided("lse", "fp32", aligned=False),
        *_SCRATCH,
        *scalars("i32", "batch", "kv_heads", "packs_per_kv_head", "group", "tiles_per_request", "seqlen_q"),
        *indices("cu_seqlens_q", "seqused_q"),
        *scalars("i32", "seqlen_k"),
        *indices("cu_seqlens_k", "seqused_k", "cache_leftpad"),
        *recipes.per_head("alibi_slopes"),
        *recipes.SCORING,
        *hook_parameters.of_masks(variant, "i32", "u8"),
        *recipes.DROPOUT * variant.dropout_p,
    ]
    captures: tuple[Parameter, ...] = ()
    generated, bends = "", False
    if variant.hooks:
        from jitattn.hooks.codegen import triton
        from jitattn.hooks.ir.derivative import derivative

        captures, generated = triton.parameters(variant.hooks), triton.source(variant.hooks)
        if slope := derivative(variant.hooks):
            generated, bends = generated + triton.source(slope, "_derivative"), True
    constants = {
        **recipes.head_sizes(variant),
        **variant.switches,
        "score_mod_bends": bends,
        # Triton loads the last product's operands before any branch in the loop, and they would spill.
        "always_masks": has_mma_sync(arch) and not variant.hooks,
        "block_rows": tile.rows,
        "block_keys": tile.keys,
        "hook_parameters": len(captures),
        **more,
    }
    name = f"backward-{gives}-{variant.formats}{variant.tags.replace('headblocks', 'blocks')}"
    plain = recipes.recipe(name, entry, arch, [*parameters, *captures], tile.warps, tile.stages, **constants)
    # Without a stated limit, ptxas gives a kernel that would spill a little as few as 32 registers.
    return replace(plain, generated=generated, flags=(*plain.flags, "maxnreg=255"))


@functools.lru_cache(maxsize=256)
def for_queries(variant: Variant, arch: str) -> Recipe:
    own = [*_tokens(variant, "out", "dq"), *(Parameter(name, "pointer", "fp32") for name in ("dlse", "dsinks"))]
    return _recipe("backward_q", "q", variant, arch, backward_tiles_for(variant, arch).q, [*own, *recipes.SINKS])


@functools.lru_cache(maxsize=256)
def for_keys(variant: Variant, arch: str) -> tuple[Recipe, ...]:
    """Wide heads take two, since the registers cannot hold both gradients."""
    _, tile, v_tile = backward_tiles_for(variant, arch)
    own = [*_tokens(variant, "dk", "dv"), *scalars("i32", "splits")]
    return tuple(
        _recipe("backward_kv", gives, variant, arch, each, own, gives_dk="k" in gives, gives_dv="v" in gives)
        for gives, each in ({"k": tile, "v": v_tile} if v_tile else {"kv": tile}).items()
    )


@functools.lru_cache(maxsize=256)
def for_splits(variant: Variant, arch: str) -> Recipe:
    parameters = [
        *_tokens(variant, "dk", "dv"),
        *scalars("i32", "splits"),
        *_SCRATCH,
        *scalars("i32", "batch", "kv_heads", "tiles_per_request", "seqlen_k"),
        *indices("cu_seqlens_k", "seqused_k", "cache_leftpad"),
    ]
    constants = {**recipes.head_sizes(variant), "block_rows": backward_tiles_for(variant, arch).kv.rows}
    return recipes.recipe(f"backward-sum-{variant.formats}", "backward_sum", arch, parameters, 8, 1, **constants)


def all_recipes(variant: Variant, arch: str) -> tuple[Recipe, ...]:
    return for_queries(variant, arch), *for_keys(variant, arch), for_splits(variant, arch)


def launches(problem: Problem) -> tuple[Launch, ...]:
    variant, arch, layouts = problem.variant, target_of(problem.device), problem.layouts
    tiles, group = backward_tiles_for(variant, arch), 1 if variant.blocks == "per_head" else variant.group_size
    query_tiles, query_tiles_each = count_tiles(layouts.q, problem.batch, group, tiles.q.rows)
    key_tiles, key_tiles_each = count_tiles(layouts.k, problem.batch, 1, tiles.kv.rows)
    key_ctas = key_tiles * problem.kv_heads
    splits = max(min(_CTAS_PER_SM * split_kv.usable_sms(problem) // key_ctas, variant.group_size), 1)
    statistics_bytes = 16 * math.prod(layouts.q.shape[:-1])
    arguments = {
        **scoring(problem),
        **hook_parameters.values(problem),
        "batch": problem.batch,
        "kv_heads": problem.kv_heads,
        "packs_per_kv_head": variant.group_size // group,
        "group": group,
        "seqlen_q": layouts.q.shape[-3],
        "seqlen_k": layouts.k.shape[-3],
        "statistics_bytes": statistics_bytes,
        "splits": splits,
    }
    for name in ("q", "k", "v", "out", "dout", "dq", "dk", "dv"):
        arguments.update(strided(name, getattr(layouts, name)))
    of_queries, of_keys = (arguments | {"tiles_per_request": each} for each in (query_tiles_each, key_tiles_each))
    partial_rows = key_ctas * splits * tiles.kv.rows * (splits > 1)
    scratch_bytes = statistics_bytes + partial_rows * 4 * (variant.head_dim + variant.head_dim_v)
    steps = (
        Launch(for_queries(variant, arch), (query_tiles * problem.heads // group, 1, 1), of_queries, scratch_bytes),
        *(Launch(recipe, (key_ctas * splits, 1, 1), of_keys) for recipe in for_keys(variant, arch)),
    )
    return steps if splits == 1 else (*steps, Launch(for_splits(variant, arch), (key_ctas, 2, 1), of_keys))
