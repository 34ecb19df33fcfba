# The built-in mask and ALiBi.
# ruff: noqa: F821
from collections import namedtuple

import triton
import triton.language as tl

# A negative side and a chunk of 0 set no limit.
Limits = namedtuple("Limits", "left right chunk")


@triton.jit
def visible_keys(limits, position, key_count):
    """The keys that a query sees, as a half-open range. Neither end falls as the position rises."""
    start = tl.where(limits.left < 0, 0, tl.maximum(position - limits.left, 0))
    end = tl.where(limits.right < 0, key_count, tl.minimum(position + limits.right + 1, key_count))
    if limits.chunk > 0:
        chunk_start = position - position % limits.chunk
        start = tl.maximum(start, chunk_start)
        end = tl.where(position < 0, 0, tl.minimum(end, chunk_start + limits.chunk))
    return start, end


@triton.jit
def seeing_positions(limits, key, first_position, key_count):
    """The same turned around: the positions of the queries that see a key."""
    start = tl.where(limits.right < 0, first_position, tl.maximum(key - limits.right, first_position))
    end = tl.where(limits.left < 0, key_count, tl.minimum(key + limits.left + 1, key_count))
    if limits.chunk > 0:
        chunk_start = key - key % limits.chunk
        start, end = tl.maximum(start, chunk_start), tl.minimum(end, chunk_start + limits.chunk)
    return start, end


@triton.jit
def from_block(keys, block_start):
    """Counted from the block's start, whatever lies near enough to matter is exact as a float."""
    return (keys - block_start).to(tl.float32)[:, None]


@triton.jit
def within(starts, ends, block_start):
    offsets = tl.arange(0, BLOCK_KEYS).to(tl.float32)
    return (offsets >= from_block(starts, block_start)) & (offsets < from_block(ends, block_start))


@triton.jit
def alibi_bias(slopes, positions, block_start):
    return slopes[:, None] * tl.abs(from_block(positions, block_start) - tl.arange(0, BLOCK_KEYS).to(tl.float32))
