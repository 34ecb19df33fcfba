# Merges the splits' results for one query row.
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

    output, row_max, row_sum = merge_partials(partials, work * partial_rows + row_in_tile, splits)
    token, head = first_query + row // group, work % kv_heads * group + row % group
    out = row_address(Strided(out, out_batch_stride, out_token_stride, out_head_stride), request, token, head)
    channels = tl.arange(0, PADDED_DIM_V)
    tl.store(out + channels, downcast(output, out.dtype.element_ty), channels < HEAD_DIM_V)
    if present(lse):
        lse = row_address(Strided(lse, lse_batch_stride, lse_token_stride, lse_head_stride), request, token, head)
        tl.store(lse, (row_max + tl.log2(row_sum)) / LOG2_E)
