# dQ for one tile of query rows, which are packed as in attention.py. It also leaves each row's statistics in scratch.
# ruff: noqa: F821
import triton
import triton.language as tl


@triton.jit
def backward_q(
    q, q_batch_stride, q_token_stride, q_head_stride,
    k, k_batch_stride, k_token_stride, k_head_stride,
    v, v_batch_stride, v_token_stride, v_head_stride,
    dout, dout_batch_stride, dout_token_stride, dout_head_stride,
    out, out_batch_stride, out_token_stride, out_head_stride,
    dq, dq_batch_stride, dq_token_stride, dq_head_stride,
    dlse, dsinks, sinks, sink_format,
    lse, lse_batch_stride, lse_token_stride, lse_head_stride, partials, statistics_bytes,
    batch, kv_heads, packs_per_kv_head, group, tiles_per_request,
    seqlen_q, cu_seqlens_q, seqused_q, seqlen_k, cu_seqlens_k, seqused_k, cache_leftpad,
    alibi_slopes, alibi_slopes_batch_stride, alibi_slopes_head_stride,
    scale, softcap, window_left, window_right, chunk, *extras
):  # fmt: skip
    OPERAND: tl.constexpr = q.dtype.element_ty

    # Last tiles first: under a causal mask they are the longest.
    work, head_packs = tl.num_programs(0) - 1 - tl.program_id(0), kv_heads * packs_per_kv_head
    tile, head_pack = work // head_packs, work % head_packs
    kv_head = head_pack // packs_per_kv_head
    tiling = Tiling(batch, seqlen_q, cu_seqlens_q, group, tiles_per_request)
    dq = Strided(dq, dq_batch_stride, dq_token_stride, dq_head_stride)
    zero_unowned(dq, tiling, tile, head_pack, HEAD_DIM, PADDED_DIM)
    request, first_row = find_tile(tiling, tile, BLOCK_ROWS)
    first_query, query_count = tokens_of(tiling, request)
    query_count = load_or(seqused_q, request, query_count)
    first_key, key_count = keys_of(Tiling(batch, seqlen_k, cu_seqlens_k, 1, 0), seqused_k, cache_leftpad, request)
    if (first_row < 0) | (first_row >= query_count * group):
        return

    # Rows past the request's end repeat its last one, and are not stored.
    last_row = tl.minimum(first_row + BLOCK_ROWS, query_count * group) - 1
    rows = tl.minimum(first_row + tl.arange(0, BLOCK_ROWS), last_row)
    valid = first_row + tl.arange(0, BLOCK_ROWS) <= last_row
    tokens, heads = first_query + rows // group, head_pack * group + rows % group
    q = row_address(Strided(q, q_batch_stride, q_token_stride, q_head_stride), request, tokens, heads)
    dout = row_address(Strided(dout, dout_batch_stride, dout_token_stride, dout_head_stride), request, tokens, heads)
    queries, douts = load_rows(q, valid, HEAD_DIM, PADDED_DIM), load_rows(dout, valid, HEAD_DIM_V, PADDED_DIM_V)

    # `delta` comes of the rounded `out`. A row's dS, with that of its sink, should add up to dLSE, and `delta_error` is
    # what is left over. That is known too late for dQ, but not for dK and the sinks.
    row_lse, delta = tl.full([BLOCK_ROWS], 0.0, tl.float32), tl.full([BLOCK_ROWS], 0.0, tl.float32)
    delta_error = tl.full([BLOCK_ROWS], 0.0, tl.float32)
    row_sum, is_huge = tl.full([BLOCK_ROWS], 0.0, tl.float32), tl.full([BLOCK_ROWS], 0, tl.int1)
    logs = Strided(lse, lse_batch_stride, lse_token_stride, lse_head_stride)
    if SOFTMAX:
        out = row_address(Strided(out, out_batch_stride, out_token_stride, out_head_stride), request, tokens, heads)
        delta = tl.sum(upcast(douts) * upcast(load_rows(out, valid, HEAD_DIM_V, PADDED_DIM_V)), 1)
        row_lse = tl.load(row_address(logs, request, tokens, heads))
        if present(dlse):
            dlogs = Strided(dlse, lse_batch_stride, lse_token_stride, lse_head_stride)
            delta_error = -tl.load(row_address(dlogs, request, tokens, heads))
            delta += delta_error
        # A row that sees nothing gets a P of 0, and whatever flows into it goes no further.
        delta, row_lse = tl.where(row_lse == -INF, 0.0, delta), tl.where(row_lse == -INF, INF, row_lse)
        if present(sinks):
            delta_error -= tl.exp(load_sinks(sinks, sink_format, heads) - row_lse) * delta
        if SCORE_MOD:  # the keys near such a row's LSE meet the ceiling, and the loop counts them
            is_huge = (tl.abs(row_lse) > HUGE_LSE) & (row_lse != INF)
            row_lse -= tl.where(is_huge, tl.abs(row_lse) * 2.0**-21 + 16, 0.0)
        row_lse *= LOG2_E
    has_huge_rows = tl.max(is_huge.to(tl.int32)) > 0 if SCORE_MOD else False
    statistics = Statistics(row_lse[:, None], delta[:, None], tl.full([], 0.0, tl.float32))
    queries, douts = as_operand(queries, OPERAND), as_operand(douts, OPERAND)

    # Some row sees each key from `start` to `end`. Every row sees those from `common_start` to `common_end`.
    limits, diagonal = Limits(window_left, window_right, chunk), key_count - query_count
    positions = rows // group + diagonal
    row_starts, row_ends = visible_keys(limits, positions, key_count)
    first_position, last_position = first_row // group + diagonal, last_row // group + diagonal
    start, common_end = visible_keys(limits, first_position, key_count)
    common_start, end = visible_keys(limits, last_position, key_count)

    scoring, slopes = scoring_of(scale, softcap, alibi_slopes), tl.full([BLOCK_ROWS], 0.0, tl.float32)
    if scoring.has_alibi:  # every block then takes the masked path, which has the bias
        slopes = tl.load(alibi_slopes + request * alibi_slopes_batch_stride + heads * alibi_slopes_head_stride)
        common_end = 0
    if DROPOUT_P:
        dropout = dropout_of(dropout_seeds, request, dropout_threshold)
    if BLOCK_MASK:
        grid = BlockGrid(
            block_states + request * block_batch_stride + head_pack * block_head_stride, block_row_stride,
            block_first_position, block_end_position, block_end_key, block_row_shift, block_key_shift,
            block_forced_state,
        )  # fmt: skip
    elif MASK_MOD:
        mask_start = load_or(mask_starts, request, 0)

    k = Strided(k, k_batch_stride, k_token_stride, k_head_stride)
    v = Strided(v, v_batch_stride, v_token_stride, v_head_stride)
    dqueries = tl.full([BLOCK_ROWS, PADDED_DIM], 0.0, tl.float32)
    dscore_sum = tl.full([BLOCK_ROWS], 0.0, tl.float32)  # `delta_error` has a layout that each step would convert to
    for segment in range((end - start + SEGMENT_KEYS - 1) // SEGMENT_KEYS if BLOCK_MASK else 1):
        stop = end
        if BLOCK_MASK:
            origin = start + segment * SEGMENT_KEYS
            nonempty, count, partial_blocks = scan_segment(grid, first_position, last_position, origin, end)
            stop = start + count * BLOCK_KEYS
        for step in range(start, stop, BLOCK_KEYS):
            first, is_partial = step, False
            if BLOCK_MASK:
                first = first_nonempty_key(nonempty, origin, end)
                is_partial, nonempty = (partial_blocks & nonempty & -nonempty) != 0, nonempty & (nonempty - 1)
            elif MASK_MOD:
                is_partial = first + BLOCK_KEYS > mask_start
            wanted, kv_idx = tl.arange(0, BLOCK_KEYS) < end - first, first + tl.arange(0, BLOCK_KEYS)
            keys = load_rows(row_address(k, request, first_key + kv_idx, kv_head), wanted, HEAD_DIM, PADDED_DIM)
            values = load_rows(row_address(v, request, first_key + kv_idx, kv_head), wanted, HEAD_DIM_V, PADDED_DIM_V)
            keys, values = as_operand(keys, OPERAND), as_operand(values, OPERAND)

            needs_mask = (first < common_start) | (first + BLOCK_KEYS > common_end)
            block = Block(
                request, heads[:, None], positions[:, None], kv_idx[None, :], positions, row_starts, row_ends, first,
                end, needs_mask, is_partial,
            )  # fmt: skip
            scores, derivative = scores_of(tl.dot(queries, tl.trans(keys)), scoring, slopes, block, *captures)
            dprobs = tl.dot(douts, tl.trans(values))
            probs, derivative = probabilities(scores, derivative, statistics, scoring, slopes, block, *captures)
            if SCORE_MOD and has_huge_rows:
                row_sum += tl.sum(probs, 1)
            if DROPOUT_P:
                dprobs = tl.where(is_kept(dropout, block.h, block.q_idx, block.kv_idx), dprobs * dropout_scale, 0.0)
            dprobs -= statistics.delta
            if SOFTMAX:
                dscore_sum += tl.sum(probs * dprobs, 1)
            dscores = score_gradients(probs, dprobs, derivative)
            dqueries = tl.dot(as_operand(downcast(dscores, OPERAND), OPERAND), keys, dqueries)

    rows = first_row + tl.arange(0, BLOCK_ROWS)  # anew, or every row's indices would hold registers through the loop
    tokens, heads = first_query + rows // group, head_pack * group + rows % group
    if SOFTMAX:
        delta += tl.where(is_huge | (row_lse == INF), 0.0, delta_error + dscore_sum)
        records = statistics_address(partials, logs, request, tokens, heads)
        tl.store(records, row_lse, valid)
        tl.store(records + 1, delta, valid)
        if present(sinks):
            shares = -tl.exp2(load_sinks(sinks, sink_format, heads) * LOG2_E - row_lse) * delta
            dlogits = Strided(dsinks, lse_batch_stride, lse_token_stride, lse_head_stride)
            tl.store(row_address(dlogits, request, tokens, heads), shares, valid)
    if SCORE_MOD and SOFTMAX:
        row_sum = tl.where(is_huge, tl.maximum(row_sum, 1.0), 1.0)
        tl.store(records + 2, -tl.log2(row_sum), valid)
        dqueries *= (scale / row_sum)[:, None]
    else:
        dqueries *= scale
    store_rows(row_address(dq, request, tokens, heads), downcast(dqueries, OPERAND), valid, HEAD_DIM)
