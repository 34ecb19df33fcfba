# What both backward kernels do with a block of Q Kᵀ: P once more, and the gradient of the scores.
# A block's first axis is the tile's own, of queries or of keys. Its second is that of the loop.
# ruff: noqa: F821
from collections import namedtuple

import triton
import triton.language as tl

# `scale` turns a dot product, or its tanh, into a score.
Scoring = namedtuple("Scoring", "scale tanh_scale has_alibi")

# The first four are a hook's arguments. Each of the tile's rows stands at one of `indices`, and meets the loop's
# indices from its start to its end. The block covers those from `first` on, and the loop ends at `stop`.
Block = namedtuple("Block", "request h q_idx kv_idx indices starts ends first stop needs_mask is_partial")

# Of each query. With a score_mod, P is `exp2(min(logit - lse, ceiling))`, all in base 2.
Statistics = namedtuple("Statistics", "lse delta ceiling")

# Beyond this, float32 has lost the row sum from the LSE. That befalls a row whose keys all have a bias such as -1e9.
HUGE_LSE = tl.constexpr(2.0**22)


@triton.jit
def scoring_of(scale, softcap, alibi_slopes):
    tanh_scale = scale / softcap if SOFTCAP else scale
    return Scoring(softcap if SOFTCAP else scale, tanh_scale, present(alibi_slopes))


@triton.jit
def scores_of(products, scoring, slopes, block, *captures):
    """Also gives their derivative by the products, but for the scale. They are scaled only if something sees them."""
    scores, derivative = products, tl.full([], 1.0, tl.float32)
    if SOFTCAP:
        scores = tanh(products * scoring.tanh_scale)
        derivative = 1 - scores * scores
    if SCORE_MOD or not SOFTMAX:
        scores *= scoring.scale
        if scoring.has_alibi:
            scores -= alibi_bias(slopes, block.indices, block.first)
        if SCORE_MOD_BENDS:
            derivative = tl.broadcast(derivative, scores)[0]
        # In a branch, a hook's loads stay out of the pipeline, whose buffers might not fit.
        if SCORE_MOD and block.first < block.stop:
            if SCORE_MOD_BENDS:
                derivative *= score_mod_derivative(scores, block.request, block.h, block.q_idx, block.kv_idx, *captures)
            scores = score_mod(scores, block.request, block.h, block.q_idx, block.kv_idx, *captures)
    return scores, derivative


@triton.jit
def probabilities(scores, derivative, statistics, scoring, slopes, block, *captures):
    """Without a softmax, P is the scores, and the derivative is masked in its place."""
    if SOFTMAX and SCORE_MOD:
        scores = tl.minimum(scores * LOG2_E - statistics.lse, statistics.ceiling, tl.PropagateNan.ALL)
    elif SOFTMAX:
        scores = scores * (scoring.scale * LOG2_E) - statistics.lse
    if MASK_MOD and block.is_partial:
        scores = mask_mod(scores, block.request, block.h, block.q_idx, block.kv_idx, *captures)
    if ALWAYS_MASKS or block.needs_mask:  # last, to drop whatever the hooks made of padding
        if SOFTMAX and not SCORE_MOD:
            scores -= alibi_bias(slopes * LOG2_E, block.indices, block.first)
        if ALWAYS_MASKS:  # one comparison, as predicates would spill too
            past_start = ((block.first - block.starts)[:, None] + tl.arange(0, BLOCK_KEYS)).to(tl.uint32)
            is_visible = past_start < tl.maximum(block.ends - block.starts, 0).to(tl.uint32)[:, None]
        else:
            is_visible = within(block.starts, block.ends, block.first)
        scores = tl.where(is_visible, scores, -INF)
    if SOFTMAX:
        probs = tl.exp2(scores)
    else:
        probs, derivative = tl.where(scores == -INF, 0.0, scores), tl.where(scores == -INF, 0.0, derivative)
    return probs, derivative


@triton.jit
def score_gradients(probs, dprobs, derivative):
    """`dprobs` has lost its row's delta already."""
    if SOFTMAX:
        gradients = probs * dprobs * derivative
        if SCORE_MOD_BENDS:  # a hidden pair's derivative may be anything
            gradients = tl.where(probs == 0, 0.0, gradients)
    else:
        gradients = dprobs * derivative
    return gradients


@triton.jit
def statistics_address(partials, lse, request, tokens, heads):
    """Scratch starts with the `Statistics`, in 16 bytes for each entry of the LSE."""
    records = Strided(partials, lse.batch_stride // 4 * 16, 16, lse.head_stride // 4 * 16)  # visibly aligned
    return row_address(records, request, tokens, heads)


@triton.jit
def zero_unowned(gradient, tiling, tile, head_pack, SIZE: tl.constexpr, PADDED: tl.constexpr):
    """The rows before and after all packed requests. Here each tile takes the rows of its own number."""
    if present(tiling.cu_seqlens):
        first, end = tl.load(tiling.cu_seqlens), tl.load(tiling.cu_seqlens + tiling.batch)
        if (tile * BLOCK_ROWS < first * tiling.group) | ((tile + 1) * BLOCK_ROWS > end * tiling.group):
            rows = tile * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
            tokens, heads = rows // tiling.group, head_pack * tiling.group + rows % tiling.group
            unowned = ((tokens < first) | (tokens >= end)) & (tokens < tiling.seqlen)
            zeros = tl.full([BLOCK_ROWS, PADDED], 0.0, tl.float32)
            addresses = row_address(gradient, tl.full([], 0, tl.int32), tokens, heads)
            store_rows(addresses, downcast(zeros, gradient.base.dtype.element_ty), unowned, SIZE)
