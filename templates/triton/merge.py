# Joins the splits' results for one query row, always in the same order.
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

    maximum = -INF
    total = 0.0
    output = tl.full([PADDED_DIM_V], 0.0, tl.float32)
    for first_split in range(0, splits, BLOCK_SPLITS):
        split = first_split + tl.arange(0, BLOCK_SPLITS)
        partial = partial_address(partials, work * partial_rows + row_in_tile, split, splits)
        maxima = tl.load(partial + HEAD_DIM_V, split < splits, other=-INF)
        sums = tl.load(partial + HEAD_DIM_V + 1, split < splits, other=0)
        outputs = load_rows(partial, split < splits, HEAD_DIM_V, PADDED_DIM_V)
        new_maximum = tl.maximum(maximum, tl.max(maxima))
        base = tl.where(new_maximum == -INF, 0.0, new_maximum)
        weights, shrink = sums * tl.exp2(maxima - base), tl.exp2(maximum - base)
        maximum, total = new_maximum, total * shrink + tl.sum(weights)
        output = output * shrink + tl.sum(outputs * weights[:, None], 0)
    output *= tl.where(total == 0, 0.0, 1 / total)

    token, head = first_query + row // group, work % kv_heads * group + row % group
    out = row_address(Strided(out, out_batch_stride, out_token_stride, out_head_stride), request, token, head)
    channels = tl.arange(0, PADDED_DIM_V)
    tl.store(out + channels, narrow(output, out.dtype.element_ty), channels < HEAD_DIM_V)
    if present(lse):
        lse = row_address(Strided(lse, lse_batch_stride, lse_token_stride, lse_head_stride), request, token, head)
        tl.store(lse, (maximum + tl.log2(total)) / LOG2_E)
