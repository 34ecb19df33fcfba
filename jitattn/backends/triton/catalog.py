"""The recipes. The mask, the group size and the page size are launch arguments, so one kernel serves them all."""

from dataclasses import replace

from jitattn.backends import extras
from jitattn.backends.triton.tiles import FAMILIES, Role, padded, tile_for
from jitattn.compiler.recipe import Constant, Kind, Parameter, Recipe
from jitattn.variant import DType, Variant

APPEND_ROWS = 16
STATE_ROWS = 8
_MERGE_ELEMENTS = 4096  # of partial results, read at once

_NAMES: dict[DType, str] = {"bfloat16": "bf16", "float16": "f16", "float8_e4m3fn": "e4m3"}
_ELEMENTS: dict[DType, str] = {"bfloat16": "bf16", "float16": "fp16", "float8_e4m3fn": "u8"}


def _scalars(kind: Kind, *names: str) -> list[Parameter]:
    return [Parameter(name, kind) for name in names]


def _indices(*names: str) -> list[Parameter]:
    return [Parameter(name, "pointer", "i32") for name in names]


def _strided(name: str, element: str, *, aligned: bool = True) -> list[Parameter]:
    strides = (Parameter(f"{name}_{axis}_stride", "i64", "", aligned) for axis in ("batch", "token", "head"))
    return [Parameter(name, "pointer", element, aligned), *strides]


def _per_head(name: str) -> list[Parameter]:
    return [Parameter(name, "pointer", "fp32"), *_scalars("i64", f"{name}_batch_stride", f"{name}_head_stride")]


_PAGE_TABLE = (
    *_indices("page_table"),
    *_scalars("i64", "page_table_stride"),
    *_scalars("i32", "page_size"),
    *_scalars("i64", "page_multiplier"),
    *_scalars("i32", "page_shift"),
)


def _results(variant: Variant) -> list[Parameter]:
    """What the attention kernel and the merge share: where each row's result goes."""
    return [
        *_strided("out", _ELEMENTS[variant.out_dtype]),
        *_strided("lse", "fp32", aligned=False),
        *_scalars("i32", "batch", "kv_heads", "group", "seqlen_q"),
        *_indices("cu_seqlens_q", "seqused_q"),
        *_scalars("i32", "tiles_per_request"),
        Parameter("partials", "pointer", "fp32", multiple_of_16=True),
        *_scalars("i32", "partial_rows", "splits"),
    ]


def _formats(variant: Variant) -> str:
    keys = f"-kv{_NAMES[variant.kv_dtype]}" if variant.kv_dtype != variant.dtype else ""
    values = f"-v{variant.head_dim_v}" if variant.head_dim_v != variant.head_dim else ""
    return f"{_NAMES[variant.dtype]}{keys}-d{variant.head_dim}{values}"


def _head_sizes(variant: Variant) -> dict[str, int]:
    dim, dim_v = variant.head_dim, variant.head_dim_v
    return {"head_dim": dim, "head_dim_v": dim_v, "padded_dim": padded(dim), "padded_dim_v": padded(dim_v)}


def _recipe(
    name: str, entry: str, arch: str, parameters: list[Parameter], warps: int, stages: int, **constants: Constant
) -> Recipe:
    return Recipe(
        name=f"triton-{name}",
        language="triton",
        arch=arch,
        template=f"{entry}.py.jinja",
        entry=entry,
        constants=(("capability", int(arch.removeprefix("sm_").removesuffix("a"))), *constants.items()),
        parameters=tuple(parameters),
        threads=32 * warps,
        flags=(f"num_stages={stages}", "enable_fp_fusion=True"),  # the default for fusion differs between releases
    )


def attention(role: Role, variant: Variant, arch: str) -> Recipe:
    query, key = _ELEMENTS[variant.dtype], _ELEMENTS[variant.kv_dtype]
    parameters = [
        *_strided("q", query),
        *_strided("qv", query),
        *_strided("k", key),
        *_strided("v", key),
        *_results(variant),
        *_scalars("i32", "least_keys", "seqlen_k"),
        *_indices("cu_seqlens_k", "seqused_k", "cache_batch_idx", "cache_leftpad"),
        *_PAGE_TABLE,
        *_per_head("q_descale"),
        *_per_head("k_descale"),
        *_per_head("v_descale"),
        *_per_head("alibi_slopes"),
        Parameter("sinks", "pointer", "u8"),
        *_scalars("i32", "sink_format"),
        *_scalars("f32", "scale", "softcap"),
        *_scalars("i32", "window_left", "window_right", "chunk"),
    ]
    switches = {"softcap": variant.softcap, "paged": variant.page_size > 0, "qv": variant.qv}
    extensions = replace(variant, blocks="none" if variant.blocks == "none" else "shared").extensions
    name = "-".join([role, _formats(variant), *(switch for switch, on in switches.items() if on), *extensions])
    tile = tile_for(role, variant, arch)
    constants = {**_head_sizes(variant), **switches, "block_rows": tile.rows, "block_keys": tile.keys}
    # In plain decode no two warps share a key. Blackwell's pipeliner rejects the assembly that this takes.
    constants["widen_once"] = (variant.qv or role == "prefill") and FAMILIES[arch] != "blackwell"
    recipe = _recipe(name, "attention", arch, parameters, tile.warps, tile.stages, **constants)
    return _extended(recipe, variant)


def _extended(recipe: Recipe, variant: Variant) -> Recipe:
    parameters = extras.mask_parameters(variant, "i32", "u8")
    if variant.blocks != "none":
        parameters += (Parameter("sets_a_kv_head", "i32"),)
    if variant.rope:
        parameters += (*_indices("q_positions", "k_positions"), *_scalars("i64", "rope_first_log2", "rope_log2_ratio"))
    captures: tuple[Parameter, ...] = ()
    if variant.hooks:
        from jitattn.backends.triton import hooks

        captures, recipe = hooks.parameters(variant.hooks), replace(recipe, generated=hooks.source(variant.hooks))
    constants = extras.constants(variant) | {
        "rope": variant.rope,
        "padded_pairs": padded(variant.head_dim // 2),
        "hook_parameters": len(captures),
    }
    return replace(
        recipe,
        constants=(*recipe.constants, *constants.items()),
        parameters=(*recipe.parameters, *parameters, *captures),
    )


def merge(variant: Variant, arch: str) -> Recipe:
    name, width = f"merge-{_NAMES[variant.out_dtype]}-d{variant.head_dim_v}", padded(variant.head_dim_v)
    parameters = [*_results(variant), *_scalars("i32", "tile_rows")]
    constants = {"head_dim_v": variant.head_dim_v, "padded_dim_v": width, "block_splits": _MERGE_ELEMENTS // width}
    return _recipe(name, "merge", arch, parameters, 4, 1, **constants)


def states(dtype: DType, arch: str) -> Recipe:
    """Its "batch" axis is that of the states."""
    parameters = [
        parameter
        for role in ("", "_other", "_out")
        for parameter in (*_strided(f"v{role}", _ELEMENTS[dtype]), *_strided(f"s{role}", "fp32", aligned=False))
    ]
    parameters += [Parameter("mask", "pointer", "u8"), *_scalars("i64", "mask_stride")]
    parameters += _scalars("i32", "count", "rows", "heads", "octets")
    return _recipe(
        f"states-{_NAMES[dtype]}", "states", arch, parameters, 4, 1, block_rows=STATE_ROWS, block_channels=128
    )


def append(variant: Variant, arch: str) -> Recipe:
    query, key = _ELEMENTS[variant.dtype], _ELEMENTS[variant.kv_dtype]
    parameters = [
        *_strided("k", key),
        *_strided("v", key),
        *_strided("k_cache", key),
        *_strided("v_cache", key),
        *_strided("q", query),
        *_strided("rotated_q", query),
        *_scalars("i32", "batch"),
        *_indices("cache_seqlens", "new_seqlens", "cache_batch_idx"),
        *_PAGE_TABLE,
        *_scalars("i32", "kv_heads", "seqlen_k"),
        *_indices("cu_seqlens_k_new"),
        *_scalars("i32", "key_tiles_per_request", "key_tiles", "heads", "seqlen_q"),
        *_indices("cu_seqlens_q"),
        *_scalars("i32", "query_tiles_per_request", "query_tiles", "queries_advance"),
        Parameter("rotary_cos", "pointer", query),
        *_scalars("i64", "rotary_cos_stride"),
        Parameter("rotary_sin", "pointer", query),
        *_scalars("i64", "rotary_sin_stride"),
        *_scalars("i32", "rotary_wide", "rotary_pairs", "rotary_interleaved"),
        *_indices("rotary_seqlens"),
    ]
    constants = {**_head_sizes(variant), "block_rows": APPEND_ROWS}
    return _recipe(f"append-{_formats(variant)}", "append", arch, parameters, 4, 1, **constants)
