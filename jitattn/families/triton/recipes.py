"""The recipes. The mask, the group size and the page size are launch arguments, so one kernel serves them all."""

import functools
from dataclasses import replace

from jitattn.compiler.recipe import Constant, Kind, Parameter, Recipe
from jitattn.core.dtypes import DTYPES, FP8, DType
from jitattn.core.targets import capability_of
from jitattn.core.variant import Variant, name_of_dtypes
from jitattn.families import hook_parameters
from jitattn.families.triton.tiles import GENERATIONS, Role, padded, tile_for

APPEND_ROWS = 16
STATE_ROWS = SCATTER_ROWS = 8
_MERGE_ELEMENTS = 4096  # of partial results, read at once

_ELEMENTS = {name: each.triton_name for name, each in DTYPES.items()}


def scalars(kind: Kind, *names: str) -> list[Parameter]:
    return [Parameter(name, kind) for name in names]


def indices(*names: str) -> list[Parameter]:
    return [Parameter(name, "pointer", "i32") for name in names]


def strided(name: str, element: str, *, aligned: bool = True) -> list[Parameter]:
    strides = (Parameter(f"{name}_{axis}_stride", "i64", "", aligned) for axis in ("batch", "token", "head"))
    return [Parameter(name, "pointer", element, aligned), *strides]


def tokens(variant: Variant, dtype: DType, *names: str) -> list[Parameter]:
    aligned = variant.alignment(dtype) == 16
    return [parameter for name in names for parameter in strided(name, _ELEMENTS[dtype], aligned=aligned)]


def per_head(name: str) -> list[Parameter]:
    return [Parameter(name, "pointer", "fp32"), *scalars("i64", f"{name}_batch_stride", f"{name}_head_stride")]


SINKS = (Parameter("sinks", "pointer", "u8"), *scalars("i32", "sink_format"))
SCORING = (*scalars("f32", "scale", "softcap"), *scalars("i32", "window_left", "window_right", "chunk"))
DROPOUT = (*indices("dropout_seeds"), *scalars("i64", "dropout_threshold"), *scalars("f32", "dropout_scale"))
_PAGE_TABLE = (
    *indices("page_table"),
    *scalars("i64", "page_table_stride"),
    *scalars("i32", "page_size"),
    *scalars("i64", "page_multiplier"),
    *scalars("i32", "page_shift"),
)


def _results(variant: Variant) -> list[Parameter]:
    """What the attention kernel and the merge share: where each row's result goes."""
    return [
        *strided("out", _ELEMENTS[variant.out_dtype]),
        *strided("lse", "fp32", aligned=False),
        *scalars("i32", "batch", "kv_heads", "group", "seqlen_q"),
        *indices("cu_seqlens_q", "seqused_q"),
        *scalars("i32", "tiles_per_request"),
        Parameter("partials", "pointer", "fp32", multiple_of_16=True),
        *scalars("i32", "partial_rows", "splits"),
    ]


def head_sizes(variant: Variant) -> dict[str, int]:
    dim, dim_v = variant.head_dim, variant.head_dim_v
    sizes = {"head_dim": dim, "head_dim_v": dim_v, "padded_dim": padded(dim), "padded_dim_v": padded(dim_v)}
    return sizes | {"fp8_alignment": variant.alignment(FP8)}


def recipe(
    name: str, entry: str, arch: str, parameters: list[Parameter], warps: int, stages: int, **constants: Constant
) -> Recipe:
    return Recipe(
        name=f"triton-{name}",
        language="triton",
        arch=arch,
        template=f"{entry}.py.jinja",
        entry=entry,
        constants=(("capability", capability_of(arch)), *constants.items()),
        parameters=tuple(parameters),
        threads=32 * warps,
        flags=(f"num_stages={stages}", "enable_fp_fusion=True"),  # the default for fusion differs between releases
    )


def _v_may_be_k(role: Role, variant: Variant, arch: str) -> bool:
    """Whether the kernel has a second loop, which loads keys that are also the values once.

    With fp8 or hooks that would take over 4 s to compile, and Hopper's prefill tile has no registers left for it.
    """
    is_plain = variant.kv_dtype != FP8 and not (variant.hooks or variant.rope or variant.qv)
    has_room = (role, GENERATIONS[arch]) != ("prefill", "hopper")
    return variant.head_dim == variant.head_dim_v > 256 and is_plain and has_room


@functools.lru_cache(maxsize=256)
def attention(role: Role, variant: Variant, arch: str) -> Recipe:
    parameters = [
        *tokens(variant, variant.dtype, "q", "qv"),
        *tokens(variant, variant.kv_dtype, "k", "v"),
        *_results(variant),
        *scalars("i32", "min_split_keys", "seqlen_k"),
        *indices("cu_seqlens_k", "seqused_k", "cache_batch_idx", "cache_leftpad"),
        *_PAGE_TABLE,
        *per_head("q_descale"),
        *per_head("k_descale"),
        *per_head("v_descale"),
        *per_head("alibi_slopes"),
        *SINKS,
        *SCORING,
        *DROPOUT * variant.dropout_p,
    ]
    parameters += hook_parameters.of_masks(variant, "i32", "u8")
    if variant.blocks != "none":
        parameters += scalars("i32", "packs_per_kv_head")
    if variant.rope:
        parameters += (*indices("q_positions", "k_positions"), *scalars("i64", "rope_first_log2", "rope_log2_ratio"))
    captures: tuple[Parameter, ...] = ()
    generated = ""
    if variant.hooks:
        from jitattn.hooks.codegen import triton

        captures, generated = triton.parameters(variant.hooks), triton.source(variant.hooks)
    tile, tags = tile_for(role, variant, arch), variant.tags.replace("headblocks", "blocks")
    constants = {
        **head_sizes(variant),
        **variant.switches,
        "paged": variant.page_size > 0,
        "block_rows": tile.rows,
        "block_keys": tile.keys,
        "v_may_be_k": _v_may_be_k(role, variant, arch),
        "padded_pairs": padded(variant.head_dim // 2),
        "hook_parameters": len(captures),
        # In plain decode no two warps share a key. Blackwell's pipeliner rejects the assembly that this takes.
        "upcast_once": (variant.qv or role == "prefill") and GENERATIONS[arch] != "blackwell",
    }
    name = f"{role}-{variant.formats}{tags}" + "-paged" * (variant.page_size > 0)
    plain = recipe(name, "attention", arch, [*parameters, *captures], tile.warps, tile.stages, **constants)
    # Unpacking fp8 under a mask of channels takes registers, and ptxas would sooner spill than give up a third CTA.
    is_tight = role == "decode" and variant.kv_dtype == FP8 and variant.head_dim != padded(variant.head_dim)
    return replace(plain, generated=generated, flags=plain.flags + ("maxnreg=255",) * is_tight)


def merge_recipe(entry: str, variant: Variant, arch: str, parameters: list[Parameter], **more: Constant) -> Recipe:
    name = f"{entry.replace('_', '-')}-{DTYPES[variant.out_dtype].short_name}-d{variant.head_dim_v}"
    width = padded(variant.head_dim_v)
    constants = {"head_dim_v": variant.head_dim_v, "padded_dim_v": width, "block_splits": _MERGE_ELEMENTS // width}
    return recipe(name, entry, arch, parameters, 4, 1, **constants, **more)


@functools.lru_cache(maxsize=256)
def merge_splits(variant: Variant, arch: str) -> Recipe:
    return merge_recipe("merge", variant, arch, [*_results(variant), *scalars("i32", "tile_rows")])


@functools.lru_cache(maxsize=256)
def states(dtype: DType, arch: str) -> Recipe:
    """Its "batch" axis is that of the states."""
    parameters = [
        parameter
        for role in ("", "_other", "_out")
        for parameter in (*strided(f"v{role}", _ELEMENTS[dtype]), *strided(f"s{role}", "fp32", aligned=False))
    ]
    parameters += [Parameter("mask", "pointer", "u8"), *scalars("i64", "mask_stride")]
    parameters += scalars("i32", "count", "rows", "heads", "vectors")
    name = f"states-{DTYPES[dtype].short_name}"
    return recipe(name, "states", arch, parameters, 4, 1, block_rows=STATE_ROWS, block_channels=128)


@functools.cache
def scatter(dtype: DType, kv_dtype: DType, arch: str) -> Recipe:
    parameters = []
    for name in "kv":
        parameters += strided(name, _ELEMENTS[dtype])
        parameters += strided(f"{name}_cache", _ELEMENTS[kv_dtype], aligned=kv_dtype != FP8)
        parameters += [Parameter(f"{name}_descale", "pointer", "fp32"), *scalars("i64", f"{name}_descale_stride")]
        parameters += scalars("i32", f"{name}_rows", f"{name}_heads", f"{name}_chunks")
    parameters += [*indices("slots"), *scalars("i64", "slots_stride")]
    parameters += scalars("i32", "first_slot", "capacity", "page_size")
    constants = {"block_rows": SCATTER_ROWS, "block_channels": 128, "fp8_alignment": 8}
    return recipe(f"scatter-{name_of_dtypes(dtype, kv_dtype)}", "scatter", arch, parameters, 4, 1, **constants)


@functools.lru_cache(maxsize=256)
def append(variant: Variant, arch: str) -> Recipe:
    query = _ELEMENTS[variant.dtype]
    parameters = [
        *tokens(variant, variant.kv_dtype, "k", "v", "k_cache", "v_cache"),
        *tokens(variant, variant.dtype, "q", "rotated_q"),
        *scalars("i32", "batch"),
        *indices("cache_seqlens", "new_seqlens", "cache_batch_idx"),
        *_PAGE_TABLE,
        *scalars("i32", "kv_heads", "seqlen_k"),
        *indices("cu_seqlens_k_new"),
        *scalars("i32", "key_tiles_per_request", "key_tiles", "heads", "seqlen_q"),
        *indices("cu_seqlens_q"),
        *scalars("i32", "query_tiles_per_request", "query_tiles", "queries_advance"),
        Parameter("rotary_cos", "pointer", query),
        *scalars("i64", "rotary_cos_stride"),
        Parameter("rotary_sin", "pointer", query),
        *scalars("i64", "rotary_sin_stride"),
        *scalars("i32", "rotary_wide", "rotary_pairs", "rotary_interleaved"),
        *indices("rotary_seqlens"),
    ]
    constants = {**head_sizes(variant), "block_rows": APPEND_ROWS}
    warps = 8 if variant.head_dim > 256 else 4
    return recipe(f"append-{variant.formats}", "append", arch, parameters, warps, 1, **constants)
