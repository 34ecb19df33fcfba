"""The host's part in a prefill's split-KV: see templates/cuda/common/tiles/split_kv.cuh.

Only the kernel knows the lengths, so it decides. The host gives it scratch where the shapes say that it may want some.
"""

from jitattn.compiler.recipe import Constant, Parameter
from jitattn.core.problem import Problem
from jitattn.core.variant import Variant
from jitattn.families.cuda.recipes import round_up

LINE_BYTES = 128
PARAMETERS = Parameter("partials", "pointer", "char"), Parameter("partials_at", "i64"), Parameter("max_splits", "i32")

# In blocks of keys: a tile that is too short to split, and what it costs to leave and merge a wave of splits.
_MAX_UNSPLIT_BLOCKS, _WAVE_OVERHEAD_BLOCKS = 4, 7
_SHORTEST_TILE_BLOCKS = 3
_MAX_SPLIT_WAVES = 3
_MAX_WHOLE_WAVES = 7  # behind more, the last one counts for too little


def partial_tile_bytes(variant: Variant, tile_rows: int) -> int:
    """Each row has its outputs, its max and its sum. One more line says which tile they belong to."""
    return tile_rows * 4 * (round_up(variant.head_dim_v, 16) + 2) + LINE_BYTES


def constants(variant: Variant, tile_rows: int) -> dict[str, Constant]:
    return {
        "tile_rows": tile_rows,
        "max_unsplit_blocks": _MAX_UNSPLIT_BLOCKS,
        "wave_overhead_blocks": _WAVE_OVERHEAD_BLOCKS,
        "partial_tile_bytes": partial_tile_bytes(variant, tile_rows),
    }


def _split_waves(tail_tiles: int, ctas: int, blocks: int) -> int:
    if tail_tiles == 0 or blocks <= _MAX_UNSPLIT_BLOCKS:
        return 0
    waves = (ctas - 1) // (ctas - tail_tiles)
    pays = waves <= _MAX_SPLIT_WAVES and blocks >= (waves + 1) * waves * _WAVE_OVERHEAD_BLOCKS
    return waves if waves == 1 or pays else 0


def max_splits(problem: Problem, tiles: int, are_alike: bool, ctas: int, block_keys: int) -> int:
    """How many splits scratch should have room for, if there are about this many tiles."""
    if problem.num_splits == 1 or problem.variant.blocks != "none" or 0 in problem.layouts.k.shape:
        return 0
    keys, is_causal = problem.max_seqlen_k, problem.window_right >= 0
    if is_causal and problem.window_left >= 0:
        keys = min(keys, problem.window_left + problem.window_right + block_keys)
    blocks = -(-keys // block_keys)
    # Whether one tile could outlast a CTA's share of all the others, were those as short as any.
    may_be_long = blocks > _MAX_UNSPLIT_BLOCKS and blocks * ctas > tiles * _SHORTEST_TILE_BLOCKS
    waves = int(may_be_long and not (are_alike and _has_one_key_length(problem)))
    whole_waves, tail_tiles = divmod(tiles, ctas)
    if are_alike and whole_waves <= _MAX_WHOLE_WAVES:
        # The last wave has the shortest tiles.
        shortest = min(keys, problem.max_seqlen_k - problem.max_seqlen_q) if is_causal and whole_waves else keys
        waves = max(waves, _split_waves(tail_tiles, ctas, -(-shortest // block_keys)))
    return ctas * waves


def _has_one_key_length(problem: Problem) -> bool:
    layouts = problem.layouts
    if layouts.cu_seqlens_k and not layouts.seqused_k:
        return bool(layouts.k.shape[0] == problem.batch * problem.max_seqlen_k)
    return not (layouts.seqused_k or layouts.cache_leftpad)
