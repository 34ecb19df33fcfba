# Writes tokens to their slots of a cache, and quantises them if that is fp8.
# A row is one head of one token. It has `chunks` times 8 channels, so that Triton knows its loads to be whole 16 bytes.
# ruff: noqa: F821
from collections import namedtuple

import triton
import triton.language as tl

Slots = namedtuple("Slots", "numbers stride first capacity page_size")


@triton.jit
def scatter_rows(new, cache, slots, descales, descale_stride, rows, heads, chunks):
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    token, head, valid = row // heads, row % heads, row < rows
    slot = token
    if present(slots.numbers):
        slot = tl.load(slots.numbers + token * slots.stride, valid, other=-1)
    valid &= (slot >= slots.first) & (slot < slots.capacity)
    scale = tl.full([BLOCK_ROWS], 1.0, tl.float32)
    if present(descales):
        scale = tl.div_rn(scale, tl.load(descales + head * descale_stride, valid, other=1.0))
    sources = row_address(new, row * 0, token, head)
    targets = row_address(cache, slot // slots.page_size, slot % slots.page_size, head)
    for first in range(0, chunks * 8, BLOCK_CHANNELS):
        channels = first + tl.arange(0, BLOCK_CHANNELS)[None, :]
        wanted = valid[:, None] & (channels < chunks * 8)
        numbers = tl.load(sources[:, None] + channels, wanted)
        if cache.base.dtype.element_ty == tl.uint8:
            tl.store(targets[:, None] + channels, float32_to_e4m3(upcast(numbers) * scale[:, None]), wanted)
        else:
            tl.store(targets[:, None] + channels, numbers, wanted)


@triton.jit
def scatter(
    k, k_batch_stride, k_token_stride, k_head_stride,
    k_cache, k_cache_batch_stride, k_cache_token_stride, k_cache_head_stride,
    k_descale, k_descale_stride, k_rows, k_heads, k_chunks,
    v, v_batch_stride, v_token_stride, v_head_stride,
    v_cache, v_cache_batch_stride, v_cache_token_stride, v_cache_head_stride,
    v_descale, v_descale_stride, v_rows, v_heads, v_chunks,
    slots, slots_stride, first_slot, capacity, page_size,
):  # fmt: skip
    slots = Slots(slots, slots_stride, first_slot, capacity, page_size)
    keys = Strided(k, k_batch_stride, k_token_stride, k_head_stride)
    cache = Strided(k_cache, k_cache_batch_stride, k_cache_token_stride, k_cache_head_stride)
    scatter_rows(keys, cache, slots, k_descale, k_descale_stride, k_rows, k_heads, k_chunks)
    values = Strided(v, v_batch_stride, v_token_stride, v_head_stride)
    cache = Strided(v_cache, v_cache_batch_stride, v_cache_token_stride, v_cache_head_stride)
    scatter_rows(values, cache, slots, v_descale, v_descale_stride, v_rows, v_heads, v_chunks)
