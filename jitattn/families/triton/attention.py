"""Chooses the tile and the splits for a call, and gives its launches."""

import math
import struct
from typing import NamedTuple

from jitattn.core.problem import Problem
from jitattn.families import hook_parameters
from jitattn.families.memo import for_any_sizes
from jitattn.families.triton import recipes, split_kv
from jitattn.families.triton.arguments import (
    Values,
    ceil_div,
    count_tiles,
    paging,
    per_head,
    scoring,
    strided,
    target_of,
)
from jitattn.families.triton.tiles import Role, tile_for
from jitattn.runtime.launch import Launch


class Schedule(NamedTuple):
    role: Role
    head_packs: int  # of query heads that share their tiles
    tile_rows: int
    partial_rows: int  # the most that a tile fills, by max_seqlen_q
    tiles: int
    extra_tiles: int  # for requests that exceed max_seqlen_q
    tiles_per_request: int
    splits: int
    min_split_keys: int  # whatever the request's length turns out to be


def schedule(problem: Problem) -> Schedule:
    """With num_splits=1 every call takes the prefill tile, so that no result depends on the rest of the batch."""
    variant, arch, q = problem.variant, target_of(problem.device), problem.layouts.q
    tokens = max(min(problem.max_seqlen_q, q.shape[-3]), 1)
    group = 1 if variant.blocks == "per_head" else variant.group_size
    few_rows = tokens * group <= 2 * tile_for("decode", variant, arch).rows
    role: Role = "decode" if few_rows and problem.num_splits != 1 else "prefill"
    rows = tile_for(role, variant, arch).rows
    tiles, tiles_per_request = count_tiles(q, problem.batch, group, rows)
    head_packs = problem.heads // group
    extra_tiles, expected = 0, ceil_div(tokens * group, rows)
    if role == "decode" and problem.batch * expected < tiles:  # a search for each tile's request would cost it 15%
        tiles, tiles_per_request, extra_tiles = problem.batch * expected, expected, q.shape[0] * group // rows + 1
    splits, min_keys = split_kv.choose(problem, role, tiles * head_packs, rows)
    partial_rows = min(rows, tokens * group)
    return Schedule(role, head_packs, rows, partial_rows, tiles, extra_tiles, tiles_per_request, splits, min_keys)


@for_any_sizes
def _strides(problem: Problem) -> Values:
    layouts, page_size = problem.layouts, problem.variant.page_size
    return {
        **strided("q", layouts.q),
        **strided("qv", layouts.qv),
        **strided("k", layouts.k),
        **strided("v", layouts.v),
        **strided("out", layouts.out),
        **paging(layouts.page_table, page_size),
        **per_head("q_descale", layouts.q_descale),
        **per_head("k_descale", layouts.k_descale),
        **per_head("v_descale", layouts.v_descale),
    }


def _arguments(problem: Problem, tiling: Schedule) -> Values:
    return {
        **_strides(problem),
        **scoring(problem),
        "batch": problem.batch,
        "kv_heads": tiling.head_packs,
        "packs_per_kv_head": tiling.head_packs // problem.kv_heads,
        "group": problem.heads // tiling.head_packs,
        "seqlen_q": problem.layouts.q.shape[-3],
        "seqlen_k": problem.key_capacity,
        "tile_rows": tiling.tile_rows,
        "tiles_per_request": tiling.tiles_per_request,
        "partial_rows": tiling.partial_rows,
        "splits": tiling.splits,
        "min_split_keys": tiling.min_split_keys,
    }


def _rope_arguments(problem: Problem) -> Values:
    logs = -math.log2(math.tau * problem.rope_scale), -2 * math.log2(problem.rope_theta) / problem.variant.head_dim
    first, ratio = struct.unpack("2q", struct.pack("2d", *logs))
    return {"rope_first_log2": first, "rope_log2_ratio": ratio}


def launches(problem: Problem) -> tuple[Launch, ...]:
    variant, arch, tiling = problem.variant, target_of(problem.device), schedule(problem)
    ctas, arguments = tiling.tiles * tiling.head_packs, _arguments(problem, tiling)
    if variant.hooks or variant.rope:
        rope = _rope_arguments(problem) if variant.rope else {}
        arguments = {**arguments, **hook_parameters.values(problem), **rope}
    grid = (ctas + tiling.extra_tiles * tiling.head_packs, tiling.splits, 1)
    attend = Launch(recipes.attention(tiling.role, variant, arch), grid, arguments)
    if tiling.splits == 1:
        return (attend,)
    scratch_bytes = split_kv.scratch_bytes(problem, ctas * tiling.partial_rows, tiling.splits)
    return attend, Launch(recipes.merge_splits(variant, arch), (ctas, tiling.partial_rows, 1), arguments, scratch_bytes)
