# Attention of one token and one tile of its heads over the keys that its indices name. docs/sparse.md has the layouts.
# ruff: noqa: F821
from collections import namedtuple

import triton
import triton.language as tl

# A cache, and one token's indices into it.
KeyList = namedtuple("KeyList", "cache page_stride slot_stride slots slots_per_page indices length")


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
    return tl.minimum(load_or(lengths, token // tokens_per_length, capacity), capacity)


@triton.jit
def sparse(
    q, q_batch_stride, q_token_stride, q_head_stride,
    out, out_batch_stride, out_token_stride, out_head_stride,
    lse, max_logits, sinks, sink_format, heads, scale,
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
    for is_extra in range(1 + (extra_topk > 0).to(tl.int32)):
        if is_extra:
            length = list_length(extra_topk_length, token, extra_tokens_per_length, extra_topk)
            keys = KeyList(
                extra_k, extra_page_stride, extra_slot_stride, extra_slots, extra_slots_per_page,
                extra_indices + token * extra_indices_stride, length,
            )  # fmt: skip
        else:
            length = list_length(topk_length, token, tokens_per_length, topk)
            keys = KeyList(k, page_stride, slot_stride, slots, slots_per_page, indices + token * indices_stride, length)
        entries = tl.arange(0, BLOCK_KEYS)
        chosen = tl.load(keys.indices + entries, entries < keys.length, other=-1)
        for start in range(0, keys.length, BLOCK_KEYS):
            exists = (chosen >= 0) & (chosen < keys.slots)
            values, rope_addresses = load_keys(keys, chosen, exists, OPERAND)
            # A block ahead, or Triton would spend half of the pipeline's stages on the indices.
            ahead = start + BLOCK_KEYS + entries
            chosen = tl.load(keys.indices + ahead, ahead < keys.length, other=-1)
            scores = tl.dot(queries, tl.trans(values))
            if ROPE_DIM > 0:
                rope_keys = as_operand(load_rows(rope_addresses, exists, ROPE_DIM, PADDED_ROPE_DIM), OPERAND)
                scores = tl.dot(rope_queries, tl.trans(rope_keys), scores)
            logits, one = tl.where(exists[None, :], scores * (scale * LOG2_E), -INF), tl.full([], 1.0, tl.float32)
            row_max, row_sum, output = online_softmax_pv(row_max, row_sum, output, logits, one, values, OPERAND)

    total = row_sum
    if present(sinks):
        total += tl.exp2(load_sinks(sinks, sink_format, head) * LOG2_E - row_max)
    output *= tl.where(row_sum == 0, 0.0, 1 / total)[:, None]
    out = row_address(Strided(out, out_batch_stride, out_token_stride, out_head_stride), token, token * 0, head)
    store_rows(out, downcast(output, OPERAND), valid, HEAD_DIM_V)
    if present(lse):
        tl.store(lse + token.to(tl.int64) * heads + head, (row_max + tl.log2(row_sum)) / LOG2_E, valid)
    if present(max_logits):
        tl.store(max_logits + token.to(tl.int64) * heads + head, row_max / LOG2_E, valid)
