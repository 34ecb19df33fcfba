# dK and dV for one tile of keys. The loop takes each block of queries once for each head that shares these keys, so
# nothing is added in memory, and the bits are the same on every run.
# ruff: noqa: F821
import triton
import triton.language as tl

BLOCK_QUERIES = BLOCK_KEYS  # the functions that all kernels share name the loop's axis after the keys


@triton.jit
def load_statistics(addresses, wanted):
    """In one load. Triton 3.6 has every thread copy its own columns of a smaller one, which takes a third longer."""
    records = tl.load(addresses[:, None] + tl.arange(0, 4)[None, :], wanted[:, None], 0.0)
    evens, odds = tl.split(tl.reshape(records, [BLOCK_QUERIES, 2, 2]))
    lse, ceiling = tl.split(evens)
    delta, _ = tl.split(odds)
    return Statistics(lse[None, :], delta[None, :], ceiling[None, :])


@triton.jit
def backward_kv(
    q, q_batch_stride, q_token_stride, q_head_stride,
    k, k_batch_stride, k_token_stride, k_head_stride,
    v, v_batch_stride, v_token_stride, v_head_stride,
    dout, dout_batch_stride, dout_token_stride, dout_head_stride,
    dk, dk_batch_stride, dk_token_stride, dk_head_stride,
    dv, dv_batch_stride, dv_token_stride, dv_head_stride,
    splits,
    lse, lse_batch_stride, lse_token_stride, lse_head_stride, partials, statistics_bytes,
    batch, kv_heads, packs_per_kv_head, group, tiles_per_request,
    seqlen_q, cu_seqlens_q, seqused_q, seqlen_k, cu_seqlens_k, seqused_k, cache_leftpad,
    alibi_slopes, alibi_slopes_batch_stride, alibi_slopes_head_stride,
    scale, softcap, window_left, window_right, chunk, *extras
):  # fmt: skip
    OPERAND: tl.constexpr = q.dtype.element_ty

    # First tiles first: under a causal mask they are the longest.
    work, split = tl.program_id(0) // splits, tl.program_id(0) % splits
    tile, kv_head = work // kv_heads, work % kv_heads
    tiling = Tiling(batch, seqlen_k, cu_seqlens_k, 1, tiles_per_request)
    dk = Strided(dk, dk_batch_stride, dk_token_stride, dk_head_stride)
    dv = Strided(dv, dv_batch_stride, dv_token_stride, dv_head_stride)
    if GIVES_DK:
        zero_unowned(dk, tiling, tile, kv_head, HEAD_DIM, PADDED_DIM)
    if GIVES_DV:
        zero_unowned(dv, tiling, tile, kv_head, HEAD_DIM_V, PADDED_DIM_V)
    request, first_token, key_count, first_key = find_key_tile(tiling, seqused_k, cache_leftpad, tile)
    first_query, query_count = tokens_of(Tiling(batch, seqlen_q, cu_seqlens_q, 1, 0), request)
    query_count = load_or(seqused_q, request, query_count)
    if (first_key < 0) | (first_key >= key_count):
        return

    # Rows past the request's end repeat its last key, and are not stored.
    last_key = tl.minimum(first_key + BLOCK_ROWS, key_count) - 1
    kv_idx = tl.minimum(first_key + tl.arange(0, BLOCK_ROWS), last_key)
    valid = first_key + tl.arange(0, BLOCK_ROWS) <= last_key
    k = row_address(Strided(k, k_batch_stride, k_token_stride, k_head_stride), request, first_token + kv_idx, kv_head)
    keys = as_operand(load_rows(k, valid, HEAD_DIM, PADDED_DIM), OPERAND)
    if GIVES_DK:
        v = Strided(v, v_batch_stride, v_token_stride, v_head_stride)
        values = load_rows(row_address(v, request, first_token + kv_idx, kv_head), valid, HEAD_DIM_V, PADDED_DIM_V)
        values = as_operand(values, OPERAND)

    # Each position from `start` to `end` sees some key. Those from `common_start` to `common_end` see all.
    limits, diagonal = Limits(window_left, window_right, chunk), key_count - query_count
    key_starts, key_ends = seeing_positions(limits, kv_idx, diagonal, key_count)
    start, common_end = seeing_positions(limits, first_key, diagonal, key_count)
    common_start, end = seeing_positions(limits, last_key, diagonal, key_count)

    scoring = scoring_of(scale, softcap, alibi_slopes)
    if scoring.has_alibi:  # every block then takes the masked path, which has the bias
        common_end = start
    if DROPOUT_P:
        dropout = dropout_of(dropout_seeds, request, dropout_threshold)
    is_partial = False
    if MASK_MOD and not BLOCK_MASK:
        is_partial = last_key >= load_or(mask_starts, request, 0)

    # The splits divide the heads that share a KV head. Under a block mask that differs among them, each is a pack.
    sharing = packs_per_kv_head * group
    first_head = kv_head * sharing + split * sharing // splits
    end_head = kv_head * sharing + (split + 1) * sharing // splits
    pack_heads = tl.minimum(group, end_head - first_head)

    q = Strided(q, q_batch_stride, q_token_stride, q_head_stride)
    dout = Strided(dout, dout_batch_stride, dout_token_stride, dout_head_stride)
    logs = Strided(lse, lse_batch_stride, lse_token_stride, lse_head_stride)
    dkeys = tl.full([BLOCK_ROWS, PADDED_DIM], 0.0, tl.float32)
    dvalues = tl.full([BLOCK_ROWS, PADDED_DIM_V], 0.0, tl.float32)
    segments = tl.maximum((end - start + SEGMENT_KEYS - 1) // SEGMENT_KEYS, 0) if BLOCK_MASK else 1
    for part in range(segments * ((end_head - first_head) // pack_heads) if BLOCK_MASK else 1):
        pack_start, next_first, count = first_head, start, (end - start + BLOCK_QUERIES - 1) // BLOCK_QUERIES
        if BLOCK_MASK:
            pack_start, origin = first_head + part // segments, start + part % segments * SEGMENT_KEYS
            grid = BlockGrid(
                block_states + request * block_batch_stride + pack_start * block_head_stride, block_row_stride,
                block_first_position, block_end_position, block_end_key, block_row_shift, block_key_shift,
                block_forced_state,
            )  # fmt: skip
            nonempty, count, partial_blocks = scan_positions(grid, first_key, last_key, origin, end)
        next_head = pack_start
        for _ in range(count * pack_heads):
            head, first = next_head, next_first
            ends_block = head + 1 == pack_start + pack_heads
            next_head = tl.where(ends_block, pack_start, head + 1)
            if BLOCK_MASK:
                first = first_nonempty_key(nonempty, origin, end)
                is_partial = (partial_blocks & nonempty & -nonempty) != 0
                nonempty = tl.where(ends_block, nonempty & (nonempty - 1), nonempty)
            else:
                next_first = tl.where(ends_block, first + BLOCK_QUERIES, first)

            wanted, positions = tl.arange(0, BLOCK_QUERIES) < end - first, first + tl.arange(0, BLOCK_QUERIES)
            tokens = positions + (first_query - diagonal)
            queries = load_rows(row_address(q, request, tokens, head), wanted, HEAD_DIM, PADDED_DIM)
            douts = load_rows(row_address(dout, request, tokens, head), wanted, HEAD_DIM_V, PADDED_DIM_V)
            queries, douts = as_operand(queries, OPERAND), as_operand(douts, OPERAND)
            slope = load_or(alibi_slopes, request * alibi_slopes_batch_stride + head * alibi_slopes_head_stride, 0.0)
            slopes = tl.full([BLOCK_ROWS], 0.0, tl.float32) + slope
            needs_mask = (first < common_start) | (first + BLOCK_QUERIES > common_end)
            block = Block(
                request, head, positions[None, :], kv_idx[:, None], kv_idx, key_starts, key_ends, first, end,
                needs_mask, is_partial,
            )  # fmt: skip

            # A hook needs the registers that dP and the statistics take, so it comes before them.
            scores, derivative = scores_of(tl.dot(keys, tl.trans(queries)), scoring, slopes, block, *captures)
            if GIVES_DK:
                dprobs = tl.dot(values, tl.trans(douts))
            statistics = Statistics(0.0, 0.0, 0.0)
            if SOFTMAX:
                statistics = load_statistics(statistics_address(partials, logs, request, tokens, head), wanted)
            if DROPOUT_P:
                kept = is_kept(dropout, block.h, block.q_idx, block.kv_idx)
            if GIVES_DK:  # before the masks' branches, across which delta would hold a register for each column
                dprobs = (tl.where(kept, dprobs * dropout_scale, 0.0) if DROPOUT_P else dprobs) - statistics.delta
            probs, derivative = probabilities(scores, derivative, statistics, scoring, slopes, block, *captures)
            if GIVES_DV:
                kept_probs = tl.where(kept, probs, 0.0) if DROPOUT_P else probs
                dvalues = tl.dot(as_operand(downcast(kept_probs, OPERAND), OPERAND), douts, dvalues)
            if GIVES_DK:
                dscores = score_gradients(probs, dprobs, derivative)
                dkeys = tl.dot(as_operand(downcast(dscores, OPERAND), OPERAND), queries, dkeys)

    dkeys *= scale
    if DROPOUT_P:
        dvalues *= dropout_scale
    if splits > 1:
        partial = partial_rows(partials, statistics_bytes, work, split, splits)
        if GIVES_DK:
            store_rows(partial, dkeys, valid, HEAD_DIM)
        if GIVES_DV:
            store_rows(partial + HEAD_DIM, dvalues, valid, HEAD_DIM_V)
    else:
        tokens = first_token + first_key + tl.arange(0, BLOCK_ROWS)
        if GIVES_DK:
            store_rows(row_address(dk, request, tokens, kv_head), downcast(dkeys, OPERAND), valid, HEAD_DIM)
        if GIVES_DV:
            store_rows(row_address(dv, request, tokens, kv_head), downcast(dvalues, OPERAND), valid, HEAD_DIM_V)
