# Merges results over disjoint keys, each an output with its base-2 LSE, for the user's `merge_state` and its kin.
# A row is one head of one token. Its states are `count` in `v` and `s`, and one more in `v_other` if that is given.
# A head has `vectors` times 8 channels, so that Triton knows its loads to be whole 16 bytes.
# ruff: noqa: F821
import triton
import triton.language as tl


@triton.jit
def scaled_output(addresses, lse, max_lse, channels, wanted):
    """An empty state adds nothing, whatever its output holds."""
    values = upcast(tl.load(addresses[:, None] + channels, wanted & (lse != -INF)[:, None], other=0))
    return values * tl.exp2(lse - max_lse)[:, None]


@triton.jit
def states(
    v, v_batch_stride, v_token_stride, v_head_stride,
    s, s_batch_stride, s_token_stride, s_head_stride,
    v_other, v_other_batch_stride, v_other_token_stride, v_other_head_stride,
    s_other, s_other_batch_stride, s_other_token_stride, s_other_head_stride,
    v_out, v_out_batch_stride, v_out_token_stride, v_out_head_stride,
    s_out, s_out_batch_stride, s_out_token_stride, s_out_head_stride,
    mask, mask_stride, count, rows, heads, vectors,
):  # fmt: skip
    v, s = (
        Strided(v, v_batch_stride, v_token_stride, v_head_stride),
        Strided(s, s_batch_stride, s_token_stride, s_head_stride),
    )
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    token, head, valid, zero = row // heads, row % heads, row < rows, row * 0
    if present(mask):
        valid &= tl.load(mask + token * mask_stride, valid, other=0) != 0
    v_other = row_address(Strided(v_other, 0, v_other_token_stride, v_other_head_stride), zero, token, head)
    v_out = row_address(Strided(v_out, 0, v_out_token_stride, v_out_head_stride), zero, token, head)

    other_lse = tl.full([BLOCK_ROWS], -INF, tl.float32)
    if present(s_other):
        others = row_address(Strided(s_other, 0, s_other_token_stride, s_other_head_stride), zero, token, head)
        other_lse = tl.load(others, valid, other=-INF)
    max_lse = other_lse
    for state in range(count):
        max_lse = tl.maximum(max_lse, tl.load(row_address(s, zero + state, token, head), valid, other=-INF))
    max_lse = tl.where(max_lse == -INF, 0.0, max_lse)
    total = tl.exp2(other_lse - max_lse)
    for state in range(count):
        total += tl.exp2(tl.load(row_address(s, zero + state, token, head), valid, other=-INF) - max_lse)

    for first in range(0, vectors * 8, BLOCK_CHANNELS):
        channels = first + tl.arange(0, BLOCK_CHANNELS)[None, :]
        wanted = valid[:, None] & (channels < vectors * 8)
        output = scaled_output(v_other, other_lse, max_lse, channels, wanted)
        for state in range(count):
            lse = tl.load(row_address(s, zero + state, token, head), valid, other=-INF)
            output += scaled_output(row_address(v, zero + state, token, head), lse, max_lse, channels, wanted)
        output *= tl.where(total == 0, 0.0, 1 / total)[:, None]
        tl.store(v_out[:, None] + channels, downcast(output, v_out.dtype.element_ty), wanted)

    tl.debug_barrier()  # in place, other threads may still be reading this LSE
    s_out = row_address(Strided(s_out, 0, s_out_token_stride, s_out_head_stride), zero, token, head)
    tl.store(s_out, max_lse + tl.log2(total), valid)
