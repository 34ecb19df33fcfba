# Attention of one token and one tile of its heads over a split of the keys that its indices name, and the merge of
# such splits. docs/sparse.md has the layouts.
# ruff: noqa: F821
from collections import namedtuple

import triton
import triton.language as tl

# A cache, and one token's indices into it.
KeyList = namedtuple("KeyList", "cache page_stride slot_stride slots slots_per_page indices")

# Where the results of a call go, and the sinks that shrink its outputs.
Results = namedtuple("Results", "out lse max_logits sinks sink_format heads")


@triton.jit
def as_pointers(addresses, dtype: tl.constexpr):
    return addresses.to(tl.pointer_type(dtype))


@triton.jit
def load_keys(keys, indices, exists, OPERAND: tl.constexpr):
    """Each key's value, and the address of its RoPE part."""
    slots = tl.where(exists, indices, 0)
    pages, rows = keys.cache + slots // keys.slots_per_page * keys.page_stride, slots % keys.slots_per_page
    addresses = pages + rows * keys.slot_stride
    if not PACKED:
        values = load_rows(as_pointers(addresses, OPERAND), exists, HEAD_DIM_V, PADDED_DIM_V)
        rope_addresses = addresses + 2 * HEAD_DIM_V
    elif ROPE_DIM > 0:
        groups = tl.reshape(upcast(load_rows(addresses, exists, 512, 512)), [BLOCK_KEYS, 4, 128])
        scales = load_rows(as_pointers(addresses + 512, tl.float32), exists, 4, 4)
        values = tl.reshape(downcast(groups * scales[:, :, None], OPERAND), [BLOCK_KEYS, 512])
        rope_addresses = addresses + 528
    else:
        groups = tl.reshape(upcast(load_rows(addresses, exists, 448, 512)), [BLOCK_KEYS, 8, 64])
        exponents = load_rows(pages + keys.slots_per_page.to(tl.int64) * 576 + rows * 8, exists, 8, 8)
        groups *= (exponents.to(tl.int32) << 23).to(tl.float32, bitcast=True)[:, :, None]
        last = upcast(load_rows(as_pointers(addresses + 448, OPERAND), exists, 64, 64))
        groups = tl.where(tl.arange(0, 8)[None, :, None] < 7, groups, last[:, None, :])
        values = tl.reshape(downcast(groups, OPERAND), [BLOCK_KEYS, 512])
        rope_addresses = addresses
    return as_operand(values, OPERAND), as_pointers(rope_addresses, OPERAND)


@triton.jit
def list_length(lengths, token, tokens_per_length, capacity):
    return tl.minimum(tl.maximum(load_or(lengths, token // tokens_per_length, capacity), 0), capacity)


@triton.jit
def store_results(results, token, head, valid, output, row_max, row_sum):
    """The outputs are normalised over the keys. The sinks join only here, since the LSE leaves them out."""
    if present(results.sinks):
        sink = tl.exp2(load_sinks(results.sinks, results.sink_format, head) * LOG2_E - row_max)
        output *= tl.where(row_sum == 0, 0.0, row_sum / (row_sum + sink))[:, None]
    out = row_address(results.out, token, token * 0, head)
    store_rows(out, downcast(output, out.dtype.element_ty), valid, HEAD_DIM_V)
    row = token.to(tl.int64) * results.heads + head
    if present(results.lse):
        tl.store(results.lse + row, (row_max + tl.log2(row_sum)) / LOG2_E, valid)
    if present(results.max_logits):
        tl.store(results.max_logits + row, row_max / LOG2_E, valid)


@triton.jit
def sparse(
    q, q_batch_stride, q_token_stride, q_head_stride,
    out, out_batch_stride, out_token_stride, out_head_stride,
    lse, max_logits, sinks, sink_format, heads, partials, splits, min_split_keys, scale,
    k, indices, topk_length, page_stride, slot_stride, indices_stride,
    slots, slots_per_page, topk, tokens_per_length,
    extra_k, extra_indices, extra_topk_length, extra_page_stride, extra_slot_stride, extra_indices_stride,
    extra_slots, extra_slots_per_page, extra_topk, extra_tokens_per_length,
):  # fmt: skip
    OPERAND: tl.constexpr = q.dtype.element_ty
    tiles = (heads + BLOCK_ROWS - 1) // BLOCK_ROWS
    token, head = tl.program_id(0) // tiles, tl.program_id(0) % tiles * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    valid, head = head < heads, tl.minimum(head, heads - 1)
    q = row_address(Strided(q, q_batch_stride, q_token_stride, q_head_stride), token, token * 0, head)
    queries = as_operand(load_rows(q, valid, HEAD_DIM_V, PADDED_DIM_V), OPERAND)
    if ROPE_DIM > 0:
        rope_queries = as_operand(load_rows(q + HEAD_DIM_V, valid, ROPE_DIM, PADDED_ROPE_DIM), OPERAND)

    row_max = tl.full([BLOCK_ROWS], -INF, tl.float32)
    row_sum = tl.full([BLOCK_ROWS], 0.0, tl.float32)
    output = tl.full([BLOCK_ROWS, PADDED_DIM_V], 0.0, tl.float32)
    # The splits divide both lists as one, in which the second starts at a whole block.
    length = list_length(topk_length, token, tokens_per_length, topk)
    extra_origin = (length + BLOCK_KEYS - 1) // BLOCK_KEYS * BLOCK_KEYS
    total = extra_origin + list_length(extra_topk_length, token, extra_tokens_per_length, extra_topk)
    split_start, split_end = split_range(0, total, tl.program_id(1), splits, min_split_keys)
    for is_extra in range(1 + (split_end > extra_origin).to(tl.int32)):
        if is_extra:
            first, end = tl.maximum(split_start - extra_origin, 0), split_end - extra_origin
            keys = KeyList(
                extra_k, extra_page_stride, extra_slot_stride, extra_slots, extra_slots_per_page,
                extra_indices + token * extra_indices_stride,
            )  # fmt: skip
        else:
            first, end = split_start, tl.minimum(split_end, length)
            keys = KeyList(k, page_stride, slot_stride, slots, slots_per_page, indices + token * indices_stride)
        entries = tl.arange(0, BLOCK_KEYS)
        chosen = tl.load(keys.indices + first + entries, first + entries < end, other=-1)
        for start in range(first, end, BLOCK_KEYS):
            exists = (chosen >= 0) & (chosen < keys.slots)
            values, rope_addresses = load_keys(keys, chosen, exists, OPERAND)
            # A block ahead, or Triton would spend half of the pipeline's stages on the indices.
            ahead = start + BLOCK_KEYS + entries
            chosen = tl.load(keys.indices + ahead, ahead < end, other=-1)
            scores = tl.dot(queries, tl.trans(values))
            if ROPE_DIM > 0:
                rope_keys = as_operand(load_rows(rope_addresses, exists, ROPE_DIM, PADDED_ROPE_DIM), OPERAND)
                scores = tl.dot(rope_queries, tl.trans(rope_keys), scores)
            logits, one = tl.where(exists[None, :], scores * (scale * LOG2_E), -INF), tl.full([], 1.0, tl.float32)
            row_max, row_sum, output = online_softmax_pv(row_max, row_sum, output, logits, one, values, OPERAND)

    output *= tl.where(row_sum == 0, 0.0, 1 / row_sum)[:, None]
    if splits > 1:
        partial = partial_address(partials, token * heads + head, tl.program_id(1), splits)
        store_partials(partial, output, row_max, row_sum, valid)
    else:
        out_rows = Strided(out, out_batch_stride, out_token_stride, out_head_stride)
        results = Results(out_rows, lse, max_logits, sinks, sink_format, heads)
        store_results(results, token, head, valid, output, row_max, row_sum)


@triton.jit
def sparse_merge(
    out, out_batch_stride, out_token_stride, out_head_stride,
    lse, max_logits, sinks, sink_format, heads, partials, splits,
):  # fmt: skip
    row, tile = tl.program_id(0), tl.arange(0, 1)  # of one row
    output, row_max, row_sum = merge_partials(partials, row, splits)
    out_rows = Strided(out, out_batch_stride, out_token_stride, out_head_stride)
    results = Results(out_rows, lse, max_logits, sinks, sink_format, heads)
    store_results(results, row // heads, row % heads + tile, tile == 0, output[None, :], row_max + tile, row_sum + tile)
