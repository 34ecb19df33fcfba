# Merges the splits' results for one query row, always in the same order.
# ruff: noqa: F821
import triton
import triton.language as tl


@triton.jit
def merge(
    out, out_batch_stride, out_token_stride, out_head_stride,
    lse, lse_batch_stride, lse_token_stride, lse_head_stride,
    batch, kv_heads, group, seqlen_q, cu_seqlens_q, seqused_q, tiles_per_request,
    partials, partial_rows, splits, tile_rows,
):  # fmt: skip
    work, row_in_tile = tl.program_id(0), tl.program_id(1)
    tiling = Tiling(batch, seqlen_q, cu_seqlens_q, group, tiles_per_request)
    request, first_row = find_tile(tiling, work // kv_heads, tile_rows)
    first_query, query_count = tokens_of(tiling, request)
    row, rows = first_row + row_in_tile, load_or(seqused_q, request, query_count) * group
    if (row < 0) | (row >= rows) | (tl.minimum(rows - first_row, tile_rows) > partial_rows):
        return

    row_max = -INF
    row_sum = 0.0
    output = tl.full([PADDED_DIM_V], 0.0, tl.float32)
    for first_split in range(0, splits, BLOCK_SPLITS):
        split = first_split + tl.arange(0, BLOCK_SPLITS)
        partial = partial_address(partials, work * partial_rows + row_in_tile, split, splits)
        split_max = tl.load(partial + HEAD_DIM_V, split < splits, other=-INF)
        split_sum = tl.load(partial + HEAD_DIM_V + 1, split < splits, other=0)
        outputs = load_rows(partial, split < splits, HEAD_DIM_V, PADDED_DIM_V)
        new_max = tl.maximum(row_max, tl.max(split_max))
        safe_max = tl.where(new_max == -INF, 0.0, new_max)
        scales, rescale = split_sum * tl.exp2(split_max - safe_max), tl.exp2(row_max - safe_max)
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(scales)
        output = output * rescale + tl.sum(outputs * scales[:, None], 0)
    output *= tl.where(row_sum == 0, 0.0, 1 / row_sum)

    token, head = first_query + row // group, work % kv_heads * group + row % group
    out = row_address(Strided(out, out_batch_stride, out_token_stride, out_head_stride), request, token, head)
    channels = tl.arange(0, PADDED_DIM_V)
    tl.store(out + channels, downcast(output, out.dtype.element_ty), channels < HEAD_DIM_V)
    if present(lse):
        lse = row_address(Strided(lse, lse_batch_stride, lse_token_stride, lse_head_stride), request, token, head)
        tl.store(lse, (row_max + tl.log2(row_sum)) / LOG2_E)
