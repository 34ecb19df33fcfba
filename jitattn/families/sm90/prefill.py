"""Prefill: tiles of 128 or 192 query rows on wgmma, fed by TMA."""

import functools
import itertools
import math
import operator
from dataclasses import asdict, dataclass, replace

from jitattn.compiler.recipe import Parameter, Recipe
from jitattn.core.dtypes import FP8
from jitattn.core.problem import Problem
from jitattn.core.variant import Variant
from jitattn.families.cuda import split_kv, tiles
from jitattn.families.cuda.parameters import STRIDES, Values, common_values, layer_values
from jitattn.families.cuda.recipes import (
    SERVES,
    SWIZZLE_BYTES,
    TYPES,
    may_start_early,
    p_dtype,
    round_up,
    row_bytes,
    softmax_limit,
)
from jitattn.families.family import Family
from jitattn.families.memo import for_any_sizes
from jitattn.families.sm90 import recipes
from jitattn.families.sm90.recipes import GROUP_ROWS, SHARED_BYTES_LIMIT, Loader, packed_heads
from jitattn.families.sm90.tensor_maps import add_key_maps, clipping_map, tail_bytes
from jitattn.runtime.launch import Launch

_BARRIER_BYTES = 2048
_ANCHOR_KEYS = 16  # the smallest page of most servers
_Q_STRIDES, _OUT_STRIDES = (operator.itemgetter(*STRIDES[name][1:]) for name in ("q", "out"))


@dataclass(frozen=True, slots=True)
class Tiling:
    consumers: int  # warpgroups of 64 rows
    block_keys: int
    narrow_keys: int  # the width of a last block that needs no more
    stages: int
    query_stages: int
    overlapped_exps: int  # that a thread computes while P V runs, at a register each
    producer_registers: int = 40


def _shared_bytes(variant: Variant, tiling: Tiling) -> int:
    query = max(row_bytes(variant.head_dim, variant.dtype), row_bytes(variant.head_dim_v, variant.out_dtype))
    total = tiling.consumers * tiling.query_stages * GROUP_ROWS * query + _BARRIER_BYTES
    for columns, dtype in ((variant.head_dim, variant.dtype), (variant.head_dim_v, p_dtype(variant))):
        staging = 0 if dtype == variant.kv_dtype else 2 * row_bytes(columns, variant.kv_dtype)
        total += tiling.block_keys * (tiling.stages * row_bytes(columns, dtype) + staging)
    return total


# For outputs up to each width, which the registers limit: the tilings from best to worst.
_TILINGS = {
    128: (Tiling(2, 128, 64, 2, 2, 40), Tiling(2, 128, 64, 2, 1, 40)),
    192: (Tiling(2, 96, 48, 2, 1, 16),),
    256: (Tiling(2, 64, 64, 2, 1, 0), Tiling(2, 48, 48, 2, 1, 0)),
}


def _is_extended(variant: Variant) -> bool:
    return variant.hooks is not None or not variant.softmax


def _extended_tiling(variant: Variant) -> Tiling:
    """Hooks get the registers of the overlapped exponentials. Both sides are powers of two, like a block mask's."""
    widths = (128, 64, 32) if variant.head_dim_v <= 128 else (64, 32)
    tilings = (Tiling(2, keys, keys, 2, query_stages, 0) for keys in widths for query_stages in (2, 1))
    return next(tiling for tiling in tilings if _shared_bytes(variant, tiling) <= SHARED_BYTES_LIMIT)


@functools.lru_cache(maxsize=256)
def tiling_for(variant: Variant) -> Tiling:
    if _is_extended(variant):
        return _extended_tiling(variant)
    if max(variant.head_dim, variant.head_dim_v) <= 64 and variant.kv_dtype != FP8:
        return Tiling(3, 128, 32 if variant.mask == "local" else 64, 3, 2, 0, producer_registers=32)
    if max(variant.head_dim, variant.head_dim_v) <= 96 and variant.kv_dtype != FP8:
        return Tiling(3, 96, 48, 2, 2, 0, producer_registers=32)
    if variant.softcap and max(variant.head_dim, variant.head_dim_v) <= 128 and variant.kv_dtype != FP8:
        return Tiling(3, 80, 32, 2, 2, 0, producer_registers=32)
    tilings = (tiling for width, some in _TILINGS.items() if variant.head_dim_v <= width for tiling in some)
    tiling = next(tiling for tiling in tilings if _shared_bytes(variant, tiling) <= SHARED_BYTES_LIMIT)
    exps = min(tiling.overlapped_exps, 16) if variant.softcap else tiling.overlapped_exps  # a cap would spill with more
    # Without a window, a narrow block would gain these tiles under 1%, and lengthen their compile by half.
    narrow_keys = tiling.narrow_keys if variant.mask == "local" else tiling.block_keys
    return replace(tiling, overlapped_exps=exps, narrow_keys=narrow_keys)


def _anchor_keys(variant: Variant) -> int:
    """A window's blocks start at a multiple of this, with or without pages."""
    return _ANCHOR_KEYS if variant.mask == "local" else 0


def box_keys(variant: Variant) -> int:
    """The most rows that one TMA box can take from a page, wherever a block starts."""
    return math.gcd(variant.page_size, tiling_for(variant).block_keys, _anchor_keys(variant) * bool(variant.page_size))


@functools.lru_cache(maxsize=256)
def loaders(variant: Variant) -> tuple[Loader, ...]:
    """The first is the fastest. The last also serves left padding, which starts a request's keys inside a box."""
    if not variant.page_size:
        return ("tma",)
    return ("paged_tma", "gather") if box_keys(variant) % 8 == 0 else ("gather",)


def _has_tail_boxes(variant: Variant) -> bool:
    """A row of one subtile gains nothing by a narrow box."""
    sizes = [
        size for size in (variant.head_dim, variant.head_dim_v) if row_bytes(size, variant.kv_dtype) > SWIZZLE_BYTES
    ]
    return any(tail_bytes(size, variant.kv_dtype) < SWIZZLE_BYTES for size in sizes)


def forms(variant: Variant) -> tuple[bool, ...]:
    """Whether a kernel can split tiles. That code costs short tiles up to 2%, so plain prefills do without it."""
    if variant.blocks != "none":
        return (False,)
    return (True,) if variant.page_size else (False, True)


@functools.lru_cache(maxsize=256)
def packs(variant: Variant) -> tuple[int, ...]:
    """The heads that can share a tile. Short requests over pages gain by more, even if a few rows are then spare."""
    exact, group = packed_heads(variant), variant.group_size
    most = max(tiles.packs_of(group, GROUP_ROWS))
    return (exact, most) if most > exact and variant.page_size and variant.blocks == "none" else (exact,)


def _beside_two_producers(variant: Variant, tiling: Tiling, loader: Loader, pack: int) -> Tiling:
    """A second producer's registers come out of the consumers', who need them for overlapped exponentials or hooks."""
    upcasts, has_spare_rows = variant.kv_dtype == FP8, GROUP_ROWS % pack > 0
    if upcasts and loader == "gather":  # one warp then finds all of a block's rows, and spills with fewer registers
        return replace(tiling, overlapped_exps=min(tiling.overlapped_exps, 24 if has_spare_rows else 28))
    is_wary = p_dtype(variant) == "float16" and variant.mask == "local"
    exps = min(tiling.overlapped_exps, 40 - 6 * has_spare_rows - 4 * is_wary)  # what each of those leaves
    is_short = tiling.overlapped_exps > 32 or (_is_extended(variant) and not upcasts)
    return replace(tiling, overlapped_exps=exps, producer_registers=32 if is_short else tiling.producer_registers)


@functools.lru_cache(maxsize=256)
def recipe(variant: Variant, loader: Loader, can_split: bool, pack: int) -> Recipe:
    tiling = tiling_for(variant)
    upcasts = variant.kv_dtype == FP8
    gather_warps = 2 if loader == "gather" and not upcasts and tiling.consumers == 2 else 1
    producers = 2 if upcasts or gather_warps > 1 else 1  # warpgroups
    if producers == 2:
        tiling = _beside_two_producers(variant, tiling, loader, pack)
    columns = round_up(variant.head_dim_v, 16)
    suffix, constants, keys_and_values = recipes.loading(
        loader, variant.page_size, box_keys(variant), tail_boxes=_has_tail_boxes(variant)
    )
    constants |= asdict(tiling) | split_kv.constants(variant, tiling.consumers * GROUP_ROWS)
    constants |= {
        "consumer_registers": (512 - producers * tiling.producer_registers) // tiling.consumers // 8 * 8,
        "gather_warps": gather_warps,
        "can_split": can_split,
        "anchor_keys": _anchor_keys(variant),
        "reads_keys_once": False,
        "p_type": TYPES[p_dtype(variant)],
        "output_columns": columns,
        # One instruction must fit a thread's registers at launch, of which a fourth warpgroup leaves too few.
        "first_columns": min(columns, 128) if producers == 2 else columns,
        "packed_heads": pack,
        "group_rows": GROUP_ROWS,
    }
    return recipes.recipe(
        "prefill",
        replace(variant, group_size=pack, page_size=0).name + (suffix or "-split" * can_split),
        variant,
        constants,
        (Parameter("q", "tensor_map"), Parameter("out_map", "tensor_map"), *keys_and_values, *tiles.PARAMETERS),
        threads=128 * (producers + tiling.consumers),
        shared_bytes=_shared_bytes(variant, tiling),
    )


@functools.lru_cache(maxsize=1024)
def _query_maps(
    variant: Variant, pack: int, heads: int, q_strides: tuple[int, int], out_strides: tuple[int, int]
) -> Values:
    box = pack, GROUP_ROWS // pack
    return {
        "q": clipping_map(variant.dtype, heads, variant.head_dim, *q_strides, *box),
        "out_map": clipping_map(variant.out_dtype, heads, variant.head_dim_v, *out_strides, *box),
    }


@functools.lru_cache(maxsize=256)
def _choices(
    variant: Variant, is_left_padded: bool, pack: int
) -> tuple[tiles.Shape, tuple[int, bool] | None, Recipe, Recipe]:
    """What no shape changes: the tile, the boxes if TMA loads, and the kernel without and with splits."""
    tiling, loader = tiling_for(variant), loaders(variant)[-is_left_padded]
    shape = tiles.Shape(pack, tiling.consumers * GROUP_ROWS, tiling.consumers * (GROUP_ROWS // pack), tiling.block_keys)
    whole, split = (recipe(variant, loader, forms(variant)[end], pack) for end in (0, -1))
    return shape, None if loader == "gather" else (box_keys(variant), _has_tail_boxes(variant)), whole, split


@for_any_sizes
def _layer_part(problem: Problem, pack: int) -> tuple[tiles.Shape, Recipe, Recipe, Values, bool]:
    """The tile, the kernel without and with splits, the values with the tensor maps, and whether it may start early."""
    shape, boxes, whole, split = _choices(problem.variant, problem.layouts.cache_leftpad is not None, pack)
    values = layer_values(problem)
    values = values | _query_maps(problem.variant, pack, problem.heads, _Q_STRIDES(values), _OUT_STRIDES(values))
    if boxes:
        add_key_maps(values, problem, *boxes)
    return shape, whole, split, values, may_start_early(problem)


def _pack_for(problem: Problem, decode_tokens: int) -> int:
    """The one that makes the fewest tiles, if one request is the longest and the others are of their mean length."""
    choices, longest, others = packs(problem.variant), problem.max_seqlen_q, problem.batch - 1
    if len(choices) == 1 or (problem.num_splits == 1 and _anchor_keys(problem.variant)):  # its tiles set the bits
        return choices[0]
    layouts, consumers = problem.layouts, tiling_for(problem.variant).consumers
    mean = max(layouts.q.shape[0] - longest, 0) / others if layouts.cu_seqlens_q and others else longest

    def count(pack: int) -> float:
        tokens = consumers * (GROUP_ROWS // pack)
        return (-(-longest // tokens) + others * max(mean / tokens + 0.5, 1) * (mean > decode_tokens)) / pack

    return min(choices, key=count)


def _all_recipes(variant: Variant, _: str) -> list[Recipe]:
    return [recipe(variant, *each) for each in itertools.product(loaders(variant), forms(variant), packs(variant))]


def launch(problem: Problem, decode_tokens: int = 0, scratch_start: int = 0) -> Launch:
    shape, whole, split, of_layer, early = _layer_part(problem, _pack_for(problem, decode_tokens))
    values = common_values(problem, decode_tokens, of_layer)
    grid, scratch_bytes = tiles.schedule(problem, values, shape, decode_tokens, scratch_start)
    early = early or decode_tokens > 0
    return Launch(split if scratch_bytes else whole, grid, values, scratch_start + scratch_bytes, early)


FAMILY = Family(
    name="sm90/prefill",
    archs={recipes.ARCH},
    serves=replace(SERVES, options=SERVES.options | {"block_mask"}),
    variant_limit=softmax_limit,
    recipes=_all_recipes,
    steps=lambda problem: (launch(problem),),
)
