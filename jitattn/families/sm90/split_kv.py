"""The host's part in cutting a prefill's tiles into pieces.

Only the kernel knows the lengths, so it decides (templates/cuda/sm90/prefill/split_kv.cuh). The host gives it scratch where
the shapes say that it may want some.
"""

from jitattn.compiler.recipe import Constant, Parameter
from jitattn.core.problem import Problem
from jitattn.core.variant import Variant
from jitattn.families.sm90.recipes import round_up

LINE_BYTES = 128
PARAMETERS = (Parameter("partials", "pointer", "char"), Parameter("partials_start", "i64"), Parameter("places", "i32"))

# In blocks of keys: a tile that is too short to cut, and what it costs to leave and merge a wave of pieces.
_MOST_UNCUT_BLOCKS, _BLOCKS_A_WAVE = 7, 7
_MOST_WAVES_OF_PIECES = 3
_MOST_WHOLE_WAVES = 7  # behind more, the last one counts for too little


def place_bytes(variant: Variant, tile_rows: int) -> int:
    """Each row has its outputs, a base and a sum. One more line says which tile they belong to."""
    return tile_rows * 4 * (round_up(variant.head_dim_v, 16) + 2) + LINE_BYTES


def constants(variant: Variant, tile_rows: int) -> dict[str, Constant]:
    return {
        "most_uncut_blocks": _MOST_UNCUT_BLOCKS,
        "blocks_a_wave": _BLOCKS_A_WAVE,
        "place_bytes": place_bytes(variant, tile_rows),
    }


def _waves_of_pieces(last_wave: int, thread_blocks: int, blocks: int) -> int:
    if last_wave == 0 or blocks <= _MOST_UNCUT_BLOCKS:
        return 0
    waves = (thread_blocks - 1) // (thread_blocks - last_wave)
    pays = waves <= _MOST_WAVES_OF_PIECES and blocks >= (waves + 1) * waves * _BLOCKS_A_WAVE
    return waves if waves == 1 or pays else 0


def places(problem: Problem, tiles: int, are_alike: bool, thread_blocks: int, block_keys: int) -> int:
    """How many pieces scratch should have room for, if there are about this many tiles."""
    if problem.num_splits == 1 or problem.variant.blocks != "none" or 0 in problem.layouts.k.shape:
        return 0
    whole_waves, last_wave = divmod(tiles, thread_blocks)
    if whole_waves > (_MOST_WHOLE_WAVES if are_alike else 0):
        return 0
    keys = problem.max_seqlen_k
    if problem.window_right >= 0:
        keys -= problem.max_seqlen_q if whole_waves else 0  # the last wave has the shortest tiles
        if problem.window_left >= 0:
            keys = min(keys, problem.window_left + problem.window_right + block_keys)
    return thread_blocks * _waves_of_pieces(last_wave, thread_blocks, -(-keys // block_keys))
