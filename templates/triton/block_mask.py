# Which blocks of keys a block mask lets a tile skip, and which of the others need the mask hook.
# A tile goes through its keys a segment at a time, with one bit of a word for each block of the segment.
# ruff: noqa: F821
from collections import namedtuple

import triton
import triton.language as tl

SEGMENT_BLOCKS = tl.constexpr(64)
SEGMENT_KEYS = tl.constexpr(SEGMENT_BLOCKS.value * BLOCK_KEYS.value)
SOME_VISIBLE, SOME_HIDDEN = tl.constexpr(1), tl.constexpr(2)

# One request's and head's table. jitattn/core/problem.py explains the fields.
BlockGrid = namedtuple(
    "BlockGrid", "states row_stride first_position end_position end_key row_shift key_shift forced_state"
)


@triton.jit
def as_bits(states, wanted):
    """The nonempty blocks, as bits and as a count, and the bits of the partial ones, which need the mask hook."""
    nonempty, bits = wanted & ((states & SOME_VISIBLE) != 0), 1 << tl.arange(0, SEGMENT_BLOCKS).to(tl.int64)
    partial_blocks = tl.sum(tl.where((states & SOME_HIDDEN) != 0, bits, 0))
    return tl.sum(tl.where(nonempty, bits, 0)), tl.sum(nonempty.to(tl.int32)), partial_blocks


@triton.jit
def scan_segment(grid, first_position, last_position, start, end):
    """The blocks of keys from `start` on, for a tile of queries."""
    first_keys = start + tl.arange(0, SEGMENT_BLOCKS) * BLOCK_KEYS
    last_keys = tl.minimum(first_keys + BLOCK_KEYS, end) - 1
    wanted = first_keys < end

    # The table says nothing of what lies outside it.
    covered = (first_position >= grid.first_position) & (last_position < grid.end_position)
    listed = wanted & (last_keys < tl.where(covered, grid.end_key, 0))
    states = tl.where(listed, grid.forced_state, SOME_VISIBLE | SOME_HIDDEN)
    first_row = (first_position - grid.first_position) >> grid.row_shift
    end_row = tl.where(covered, ((last_position - grid.first_position) >> grid.row_shift) + 1, first_row)
    max_columns = (tl.full([], BLOCK_KEYS - 1, tl.int32) >> grid.key_shift) + 2
    for row in range(first_row, end_row):
        for step in range(max_columns):
            columns = tl.minimum((first_keys >> grid.key_shift) + step, last_keys >> grid.key_shift)
            states |= tl.load(grid.states + row * grid.row_stride + columns, listed, other=0).to(tl.int32)
    return as_bits(states, wanted)


@triton.jit
def scan_positions(grid, first_key, last_key, start, end):
    """The same for a tile of keys, whose segment runs over the positions of queries."""
    firsts = start + tl.arange(0, SEGMENT_BLOCKS) * BLOCK_KEYS
    lasts, wanted = tl.minimum(firsts + BLOCK_KEYS, end) - 1, firsts < end
    listed = wanted & (firsts >= grid.first_position) & (lasts < grid.end_position) & (last_key < grid.end_key)
    states = tl.where(listed, grid.forced_state, SOME_VISIBLE | SOME_HIDDEN)
    first_rows = (firsts - grid.first_position) >> grid.row_shift
    last_rows = (lasts - grid.first_position) >> grid.row_shift
    max_rows = (tl.full([], BLOCK_KEYS - 1, tl.int32) >> grid.row_shift) + 2
    for column in range(first_key >> grid.key_shift, (last_key >> grid.key_shift) + 1):
        for step in range(max_rows):
            rows = tl.minimum(first_rows + step, last_rows)
            states |= tl.load(grid.states + rows * grid.row_stride + column, listed, other=0).to(tl.int32)
    return as_bits(states, wanted)


@triton.jit
def first_nonempty_key(nonempty, start, end):
    """Where the block of the lowest bit starts. As a float, a power of two has the bit's number for its exponent."""
    exponent = ((nonempty & -nonempty).to(tl.float32).to(tl.int32, bitcast=True) >> 23) & 0xFF
    return tl.where(nonempty == 0, end, start + (exponent - 127) * BLOCK_KEYS)
