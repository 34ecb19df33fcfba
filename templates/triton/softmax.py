# The online softmax of a tile's rows, with the product P V.
# ruff: noqa: F821
import triton
import triton.language as tl

# Scores are in base 2, unless a hook or the caller sees them. Then log2(e) comes late, after the row max is off.
HOOKED = tl.constexpr(bool(SCORE_MOD or MASK_MOD or not SOFTMAX))
EARLY_LOG2_E, LATE_LOG2_E = (tl.constexpr(1.0), LOG2_E) if HOOKED else (LOG2_E, tl.constexpr(1.0))


@triton.jit
def load_sinks(sinks, sink_format, heads):
    if sink_format == 0:
        logits = upcast(tl.load(sinks.to(tl.pointer_type(tl.bfloat16)) + heads))
    elif sink_format == 1:
        logits = upcast(tl.load(sinks.to(tl.pointer_type(tl.float16)) + heads))
    else:
        logits = tl.load(sinks.to(tl.pointer_type(tl.float32)) + heads)
    return logits


@triton.jit
def exact_for_huge(block_max, scale, safe_max):
    """Each row's factor and offset for the fused `score * scale - row max`.

    The row max is a rounded logit, and the fused product is exact. Where they differ by enough to overflow P, so do
    any two unequal logits. A power of two near the scale then ranks the keys alike, and its products are exact.
    """
    logits = product(block_max, scale)
    power = (scale.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    is_huge = (tl.abs(logits) > 2.0**26) & (logits != -INF)
    return tl.where(is_huge, power, scale), tl.where(is_huge, block_max * power + (safe_max - logits), safe_max)


@triton.jit
def online_softmax_pv(row_max, row_sum, output, scores, scale, values, OPERAND: tl.constexpr, kept=None):
    """Dropout leaves the row sum whole."""
    if SOFTMAX:
        block_max = tl.max(scores, 1)
        new_max = tl.maximum(row_max, block_max if HOOKED else product(block_max, scale))
        safe_max = tl.where(new_max == -INF, 0.0, new_max)
        if HOOKED:
            probs = tl.exp2((scores - safe_max[:, None]) * LATE_LOG2_E)
        else:
            factors, offsets = exact_for_huge(block_max, scale, safe_max)
            probs = tl.exp2(scores * factors[:, None] - offsets[:, None])
        rescale = tl.exp2((row_max - safe_max) * LATE_LOG2_E)
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(probs, 1)
        output *= rescale[:, None]
    else:
        probs = tl.where(scores == -INF, 0.0, scores)
    if DROPOUT_P:
        probs = tl.where(kept, probs, 0.0)
    return row_max, row_sum, tl.dot(as_operand(downcast(probs, OPERAND), OPERAND), values, output)


@triton.jit
def finalize(row_max, row_sum, output, value_scale, splits):
    """The outputs, the base-2 row max and the row sum. Those stay apart, since a huge max would swallow the sum."""
    if SOFTMAX:
        output *= tl.where(row_sum == 0, 0.0, value_scale / row_sum)[:, None]
        row_max *= LATE_LOG2_E
    else:  # the merge takes the mean of splits whose max and sum are the same
        output, row_max = output * (value_scale * splits), tl.full([BLOCK_ROWS], 0.0, tl.float32)
    return output, row_max, row_sum
