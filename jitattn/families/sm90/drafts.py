"""Drafts: too many rows a request for the decode kernel's tile or its merge, and too few to share out by tiles."""

import functools

from jitattn.compiler.recipe import Constant
from jitattn.core.dtypes import FP8, HALVES
from jitattn.core.problem import Problem
from jitattn.core.targets import RESERVED_BYTES
from jitattn.core.variant import Variant
from jitattn.families.cuda import decode, stream_k
from jitattn.families.cuda.recipes import MAX_PREFILL_HEAD_DIM, MAX_REQUESTS, round_up, row_bytes
from jitattn.families.family import FLASH_ATTENTION, Family, Serves, up_to
from jitattn.families.sm90 import merged, recipes
from jitattn.families.sm90.decode import FAMILY as DECODE
from jitattn.families.sm90.recipes import Loader
from jitattn.families.sm90.wide import BLOCK_KEYS, TILE_ROWS, box_keys, is_wide
from jitattn.runtime.launch import Launch

_MAX_UNSPLIT_KEYS = 256  # take less time than a merge
_MANY_SPLITS = 4  # of the mean request
_MAX_STAGES = 6  # whose barriers fit in _BARRIER_BYTES
_SM_BYTES, _BARRIER_BYTES = recipes.SHARED_BYTES_LIMIT + RESERVED_BYTES, 1024


def _ctas_per_sm(variant: Variant) -> int:
    """With small heads, one consumer would not keep up with an SM's share of the bandwidth."""
    return 2 if max(variant.head_dim, variant.head_dim_v) <= 128 else 1


@functools.lru_cache(maxsize=256)
def recipes_of(variant: Variant, loader: Loader) -> merged.Kernels:
    suffix, constants, keys_and_values = recipes.loading(loader, variant.page_size, box_keys(variant))
    variant, name = stream_k.generic(variant)
    key_bytes, value_bytes = (row_bytes(size, variant.dtype) for size in (variant.head_dim, variant.head_dim_v))
    fixed_bytes, stage_bytes = TILE_ROWS * key_bytes + _BARRIER_BYTES, BLOCK_KEYS * (key_bytes + value_bytes)
    room = _SM_BYTES // _ctas_per_sm(variant) - RESERVED_BYTES - fixed_bytes
    stages = min(room // stage_bytes, _MAX_STAGES)
    sizes = {"tile_rows": TILE_ROWS, "block_keys": BLOCK_KEYS}
    own: dict[str, Constant] = {
        "stages": stages,
        "consumers": 1,
        "ctas_per_sm": _ctas_per_sm(variant),
        "gather_warps": 2 if loader == "gather" else 1,
        "output_columns": round_up(variant.head_dim_v, 16),
        "reads_keys_once": True,
    }
    attention = recipes.recipe(
        "drafts",
        name + suffix,
        variant,
        {**constants, **sizes, **own},
        (*keys_and_values, *stream_k.PARAMETERS),
        threads=256,
        shared_bytes=fixed_bytes + stages * stage_bytes,
    )
    return merged.Kernels(attention, merged.merge_recipe(f"{name}-drafts", variant, sizes, stream_k.PARAMETERS))


def _is_for(variant: Variant) -> bool:
    is_plain = variant.hooks is None and variant.softmax and variant.blocks == "none" and not variant.qv
    return is_plain and variant.kv_dtype != FP8 and not is_wide(variant)


def _decode_would_merge_slowly(problem: Problem, rows: int) -> bool:
    """Without mailboxes, one CTA merges all splits. A few long requests have many, and wide rows take passes."""
    variant = problem.variant
    has_many_splits = problem.batch * problem.kv_heads * _MANY_SPLITS <= problem.usable_sms and variant.mask != "local"
    takes_passes = rows * variant.head_dim_v > decode.columns_merged_at_once(variant, recipes.ARCH)
    return has_many_splits and takes_passes and not decode.has_mailboxes(problem)


def _suits(problem: Problem) -> bool:
    variant, rows = problem.variant, problem.max_seqlen_q * problem.variant.group_size
    if rows > TILE_ROWS and problem.max_seqlen_q > 1:  # the prefill kernel's tile is faster, where a group fits it
        return False
    if rows <= decode.tile_rows_for(variant) and not _decode_would_merge_slowly(problem, rows):
        return False
    can = problem.num_splits != 1 and problem.softmax_scale > 0 and not FAMILY.refusal(problem)
    return can and not (decode.is_short(problem) and DECODE.suits(problem))


def _launches(problem: Problem) -> tuple[Launch, ...]:
    q_tiles = stream_k.q_tile_count(problem, problem.max_seqlen_q, TILE_ROWS)
    ctas = problem.usable_sms * _ctas_per_sm(problem.variant)
    stays_whole = problem.max_seqlen_k <= _MAX_UNSPLIT_KEYS and problem.batch <= MAX_REQUESTS
    partition = stream_k.UNSPLIT if stays_whole else stream_k.balanced(ctas, q_tiles)
    return merged.launches_over_cache(problem, recipes_of, TILE_ROWS, partition, q_tiles)


FAMILY = Family(
    name="sm90/drafts",
    archs={recipes.ARCH},
    serves=Serves(
        options=FLASH_ATTENTION,
        needs=frozenset({"page_table"}),
        dtypes=HALVES,
        head_dims=[(up_to(MAX_PREFILL_HEAD_DIM),) * 2],
    ),
    is_for=_is_for,
    suits=_suits,
    recipes=lambda variant, _: merged.all_recipes(variant, recipes_of),
    steps=_launches,
)
