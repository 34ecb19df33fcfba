# Attention for one tile of query rows, one KV head and one split of the keys. Prefill and decode differ in tile shape.
# Row r of a request is head r % group of token r // group, so all the heads of a group share one pass over the keys.
# ruff: noqa: F821
import triton
import triton.language as tl


@triton.jit
def find_block(pages, cache_row, first_slot, keys_left, unseen=0):
    """The first two indices of each key of a block."""
    offsets = tl.arange(0, BLOCK_KEYS)
    if PAGED:
        page, in_page = find_slots(pages, first_slot + offsets, (offsets >= unseen) & (offsets < keys_left))
    else:
        page, in_page = cache_row, first_slot + offsets
    return page, in_page


@triton.jit
def load_descale(descales, request, batch_stride, kv_head, head_stride):
    return load_or(descales, request * batch_stride + kv_head * head_stride, 1.0)


@triton.jit
def attention(
    q, q_batch_stride, q_token_stride, q_head_stride,
    qv, qv_batch_stride, qv_token_stride, qv_head_stride,
    k, k_batch_stride, k_token_stride, k_head_stride,
    v, v_batch_stride, v_token_stride, v_head_stride,
    out, out_batch_stride, out_token_stride, out_head_stride,
    lse, lse_batch_stride, lse_token_stride, lse_head_stride,
    batch, kv_heads, group, seqlen_q, cu_seqlens_q, seqused_q, tiles_per_request,
    partials, partial_rows, splits, min_split_keys,
    seqlen_k, cu_seqlens_k, seqused_k, cache_batch_idx, cache_leftpad,
    page_table, page_table_stride, page_size, page_multiplier, page_shift,
    q_descale, q_descale_batch_stride, q_descale_head_stride,
    k_descale, k_descale_batch_stride, k_descale_head_stride,
    v_descale, v_descale_batch_stride, v_descale_head_stride,
    alibi_slopes, alibi_slopes_batch_stride, alibi_slopes_head_stride,
    sinks, sink_format, scale, softcap, window_left, window_right, chunk, *extras
):  # fmt: skip
    OPERAND: tl.constexpr = tl.float16 if q.dtype.element_ty == tl.uint8 else q.dtype.element_ty

    # Last tiles first: under a causal mask they are the longest.
    work, split = tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(1)
    # If heads differ in their block masks, each is a pack of its own, and `kv_heads` counts those.
    head_pack = work % kv_heads
    kv_head = head_pack // packs_per_kv_head if BLOCK_MASK else head_pack
    tiling = Tiling(batch, seqlen_q, cu_seqlens_q, group, tiles_per_request)
    extra = work // kv_heads - batch * tiles_per_request
    is_extra = (tiles_per_request > 0) & (extra >= 0)
    if is_extra:
        request, first_row = find_extra_tile(tiling, extra, BLOCK_ROWS)
    else:
        request, first_row = find_tile(tiling, work // kv_heads, BLOCK_ROWS)
    first_query, query_count = tokens_of(tiling, request)
    query_count = load_or(seqused_q, request, query_count)
    first_slot, key_count = keys_of(Tiling(batch, seqlen_k, cu_seqlens_k, 1, 0), seqused_k, cache_leftpad, request)
    cache_row = load_or(cache_batch_idx, request, request)
    # Scratch is sized by max_seqlen_q. The tiles of a request that exceeds it may find no room there.
    if is_extra | (tl.minimum(query_count * group - first_row, BLOCK_ROWS) > partial_rows):
        splits = 1
    if (first_row < 0) | (first_row >= query_count * group) | (split >= splits):
        return

    # Rows past the request's end repeat its last one, and are not stored.
    last_row = tl.minimum(first_row + BLOCK_ROWS, query_count * group) - 1
    rows = tl.minimum(first_row + tl.arange(0, BLOCK_ROWS), last_row)
    valid = first_row + tl.arange(0, BLOCK_ROWS) <= last_row
    tokens, heads = first_query + rows // group, head_pack * group + rows % group
    q = row_address(Strided(q, q_batch_stride, q_token_stride, q_head_stride), request, tokens, heads)
    if ROPE:
        frequencies = rope_frequencies(rope_first_log2, rope_log2_ratio)
        first_key_position = load_or(k_positions, request, 0)
        query_positions = load_or(q_positions, tokens, rows // group + key_count - query_count)
        queries, other_queries = load_rotated(q, valid, query_positions, frequencies, OPERAND)
    else:
        queries = as_operand(load_rows(q, valid, HEAD_DIM, PADDED_DIM), OPERAND)
    if QV:
        qv = row_address(Strided(qv, qv_batch_stride, qv_token_stride, qv_head_stride), request, tokens, heads)
        value_queries = as_operand(load_rows(qv, valid, HEAD_DIM_V, PADDED_DIM_V), OPERAND)

    # Some row sees each key from `start` to `end`. Every row sees those from `common_start` to `common_end`.
    limits, diagonal = Limits(window_left, window_right, chunk), key_count - query_count
    positions = rows // group + diagonal
    row_starts, row_ends = visible_keys(limits, positions, key_count)
    first_position = first_row // group + diagonal
    start, common_end = visible_keys(limits, first_position, key_count)
    last_position = last_row // group + diagonal
    common_start, end = visible_keys(limits, last_position, key_count)
    # Blocks lie at the same keys in any call, and so give a row the same bits. Pages before `first_key` may be gone.
    first_key = start
    start, end = split_range(start - start % BLOCK_KEYS, end, split, splits, min_split_keys)

    # From here on, `scale` turns a dot product, or its tanh, into a score.
    key_scale, value_scale = 1.0, 1.0
    if k.dtype.element_ty == tl.uint8:
        scale *= load_descale(q_descale, request, q_descale_batch_stride, kv_head, q_descale_head_stride)
        key_scale = load_descale(k_descale, request, k_descale_batch_stride, kv_head, k_descale_head_stride)
        value_scale = load_descale(v_descale, request, v_descale_batch_stride, kv_head, v_descale_head_stride)
    if not QV:
        scale *= key_scale
    if SOFTCAP:
        tanh_scale, scale = scale / softcap, softcap
    scale *= EARLY_LOG2_E
    slopes = tl.full([BLOCK_ROWS], 0.0, tl.float32)
    if present(alibi_slopes):
        slopes = tl.load(alibi_slopes + request * alibi_slopes_batch_stride + heads * alibi_slopes_head_stride)
        slopes *= EARLY_LOG2_E
    # Usually the scale joins the softmax's subtraction in one instruction, in all blocks, so that all round alike.
    early_scale, late_scale = 1.0, scale
    if present(alibi_slopes) | (scale <= 0):
        early_scale, late_scale = scale, tl.full([], 1.0, tl.float32)
        common_end = 0  # the largest product need not be the largest score, so every block takes the masked path

    # The sink is a first key, of the first split only, whose value is zero.
    row_max = tl.full([BLOCK_ROWS], -INF, tl.float32)
    if present(sinks) & (split == 0):
        row_max = load_sinks(sinks, sink_format, heads) * EARLY_LOG2_E
    row_sum = tl.full([BLOCK_ROWS], 1.0, tl.float32)
    output = tl.full([BLOCK_ROWS, PADDED_DIM_V], 0.0, tl.float32)

    k = Strided(k, k_batch_stride, k_token_stride, k_head_stride)
    v = Strided(v, v_batch_stride, v_token_stride, v_head_stride)
    pages = Pages(page_table + cache_row * page_table_stride, page_size, page_multiplier, page_shift)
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

    # Triton pipelines no load that stands in a branch. So keys that are also the values get a whole loop of their own.
    for V_IS_K in tl.static_range(1 + V_MAY_BE_K):
        segments = (end - start + SEGMENT_KEYS - 1) // SEGMENT_KEYS if BLOCK_MASK else 1
        if V_MAY_BE_K:
            segments = tl.where(is_same_tensor(k, v) == V_IS_K, segments, 0)
        for segment in range(segments):
            first_start, stop = start, end
            if BLOCK_MASK:
                origin = start + segment * SEGMENT_KEYS
                nonempty, count, partial_blocks = scan_segment(grid, first_position, last_position, origin, end)
                first_start, stop = first_nonempty_key(nonempty, origin, end), start + count * BLOCK_KEYS
            page, in_page = find_block(
                pages, cache_row, first_slot + first_start, end - first_start, first_key - first_start
            )
            for step in range(start, stop, BLOCK_KEYS):
                block_start = first_nonempty_key(nonempty, origin, end) if BLOCK_MASK else step
                kv_idx = block_start + tl.arange(0, BLOCK_KEYS)
                wanted = (kv_idx >= first_key) & (kv_idx < end)
                key_rows = row_address(k, page, in_page, kv_head)
                if ROPE:
                    keys, other_keys = load_rotated(key_rows, wanted, first_key_position + kv_idx, frequencies, OPERAND)
                else:
                    keys = as_operand(load_rows(key_rows, wanted, HEAD_DIM, PADDED_DIM), OPERAND)
                if V_IS_K:
                    values = keys
                else:
                    values = load_rows(row_address(v, page, in_page, kv_head), wanted, HEAD_DIM_V, PADDED_DIM_V)
                    values = as_operand(values, OPERAND)

                block_end = block_start + BLOCK_KEYS
                next_start = block_end
                if BLOCK_MASK:
                    is_partial, nonempty = (partial_blocks & nonempty & -nonempty) != 0, nonempty & (nonempty - 1)
                    next_start = first_nonempty_key(nonempty, origin, end)
                elif MASK_MOD:
                    is_partial = block_end > mask_start
                # A block ahead, or Triton would spend half of the pipeline's stages on the page table.
                page, in_page = find_block(pages, cache_row, first_slot + next_start, end - next_start)

                scores = tl.dot(queries, tl.trans(keys))
                if ROPE:
                    scores = tl.dot(other_queries, tl.trans(other_keys), scores)
                if QV:
                    scores = scores * key_scale + tl.dot(value_queries, tl.trans(values)) * value_scale
                if SOFTCAP:
                    scores = tanh(scores * tanh_scale)  # before the mask, or -inf would become -1

                needs_mask = (block_start < common_start) | (block_end > common_end)
                if HOOKED:
                    scores, h, q_idx = scores * scale, heads[:, None], positions[:, None]
                    if present(alibi_slopes):
                        scores -= alibi_bias(slopes, positions, block_start)
                    # In a branch, a hook's loads stay out of the pipeline, whose buffers might not fit.
                    if SCORE_MOD and block_start < end:
                        scores = score_mod(scores, request, h, q_idx, kv_idx[None, :], *captures)
                    if MASK_MOD and is_partial:
                        scores = mask_mod(scores, request, h, q_idx, kv_idx[None, :], *captures)
                    if needs_mask:  # last, to drop whatever the hooks made of padding
                        scores = tl.where(within(row_starts, row_ends, block_start), scores, -INF)
                elif needs_mask:
                    visible = within(row_starts, row_ends, block_start)
                    scores = tl.where(visible, scores * early_scale - alibi_bias(slopes, positions, block_start), -INF)

                kept = is_kept(dropout, heads[:, None], positions[:, None], kv_idx[None, :]) if DROPOUT_P else None
                row_max, row_sum, output = online_softmax_pv(
                    row_max, row_sum, output, scores, late_scale, values, OPERAND, kept
                )

    if DROPOUT_P:
        value_scale *= dropout_scale
    output, row_max, row_sum = finalize(row_max, row_sum, output, value_scale, splits)
    rows = first_row + tl.arange(0, BLOCK_ROWS)  # anew, or every row's indices would hold registers through the loop
    valid = rows < query_count * group
    if splits > 1:
        partial = partial_address(partials, work * partial_rows + rows - first_row, split, splits)
        store_partials(partial, output, row_max, row_sum, valid)
    else:
        tokens, heads = first_query + rows // group, head_pack * group + rows % group
        results = Strided(out, out_batch_stride, out_token_stride, out_head_stride)
        store_rows(
            row_address(results, request, tokens, heads), downcast(output, out.dtype.element_ty), valid, HEAD_DIM_V
        )
        if present(lse):
            logs = Strided(lse, lse_batch_stride, lse_token_stride, lse_head_stride)
            tl.store(row_address(logs, request, tokens, heads), (row_max + tl.log2(row_sum)) / LOG2_E, valid)
