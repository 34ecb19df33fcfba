# Adds the splits' shares of dK and dV for one tile of keys, in their order.
# ruff: noqa: F821
import triton
import triton.language as tl


@triton.jit
def store_sum(addresses, partials, statistics_bytes, splits, first, valid, SIZE: tl.constexpr, PADDED: tl.constexpr):
    WIDTH: tl.constexpr = PADDED if PADDED < 128 else 128  # more columns at a time would spill
    for column in tl.static_range(0, PADDED, WIDTH):
        total = tl.full([BLOCK_ROWS, WIDTH], 0.0, tl.float32)
        for split in range(splits):
            rows = partial_rows(partials, statistics_bytes, tl.program_id(0), split, splits)
            total += load_rows(rows + first + column, valid, SIZE - column, WIDTH)
        store_rows(addresses + column, downcast(total, addresses.dtype.element_ty), valid, SIZE - column)


@triton.jit
def backward_sum(
    dk, dk_batch_stride, dk_token_stride, dk_head_stride,
    dv, dv_batch_stride, dv_token_stride, dv_head_stride,
    splits, partials, statistics_bytes, batch, kv_heads, tiles_per_request,
    seqlen_k, cu_seqlens_k, seqused_k, cache_leftpad,
):  # fmt: skip
    tile, kv_head = tl.program_id(0) // kv_heads, tl.program_id(0) % kv_heads
    tiling = Tiling(batch, seqlen_k, cu_seqlens_k, 1, tiles_per_request)
    request, first_token, key_count, first_key = find_key_tile(tiling, seqused_k, cache_leftpad, tile)
    kv_idx = first_key + tl.arange(0, BLOCK_ROWS)
    tokens, valid = first_token + kv_idx, (first_key >= 0) & (kv_idx < key_count)
    if tl.program_id(1) == 0:
        dkeys = row_address(Strided(dk, dk_batch_stride, dk_token_stride, dk_head_stride), request, tokens, kv_head)
        store_sum(dkeys, partials, statistics_bytes, splits, 0, valid, HEAD_DIM, PADDED_DIM)
    else:
        dvalues = row_address(Strided(dv, dv_batch_stride, dv_token_stride, dv_head_stride), request, tokens, kv_head)
        store_sum(dvalues, partials, statistics_bytes, splits, HEAD_DIM, valid, HEAD_DIM_V, PADDED_DIM_V)
