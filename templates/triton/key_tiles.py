# A tile of keys of the backward pass, and where its gradients go.
# ruff: noqa: F821
import triton
import triton.language as tl


@triton.jit
def find_key_tile(tiling, seqused_k, cache_leftpad, tile):
    """The request, its first token and its number of keys, and the tile's first key, which may lie outside it."""
    request, first_key = find_tile(tiling, tile, BLOCK_ROWS)
    first_token, key_count = keys_of(tiling, seqused_k, cache_leftpad, request)
    return request, first_token, key_count, first_key


@triton.jit
def partial_rows(partials, statistics_bytes, work, split, splits):
    """After the statistics, scratch has each split's tiles. A row is that of dK, and then that of dV."""
    first_row = (work * splits + split).to(tl.int64) * BLOCK_ROWS
    tiles = (partials.to(tl.pointer_type(tl.uint8)) + statistics_bytes).to(partials.dtype)
    return tiles + (first_row + tl.arange(0, BLOCK_ROWS)) * (HEAD_DIM + HEAD_DIM_V)
