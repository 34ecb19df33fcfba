# The running softmax of a tile's rows: their maxima, their sums and their weighted values.
# ruff: noqa: F821
import triton
import triton.language as tl

# Scores are in base 2, unless a hook or the caller sees them. Then they stay as they are until their maximum is off.
HOOKED = tl.constexpr(bool(SCORE_MOD or MASK_MOD or not SOFTMAX))
UNIT, TO_BASE_2 = (tl.constexpr(1.0), LOG2_E) if HOOKED else (LOG2_E, tl.constexpr(1.0))


@triton.jit
def load_sinks(sinks, sink_format, heads):
    if sink_format == 0:
        logits = widen(tl.load(sinks.to(tl.pointer_type(tl.bfloat16)) + heads))
    elif sink_format == 1:
        logits = widen(tl.load(sinks.to(tl.pointer_type(tl.float16)) + heads))
    else:
        logits = tl.load(sinks.to(tl.pointer_type(tl.float32)) + heads)
    return logits


@triton.jit
def exact_for_huge(largest, scale, base):
    """Each row's factor and offset for the fused `score * scale - base`.

    The base is a rounded logit, and the fused product is exact. Where they differ by enough to overflow a weight, so do
    any two unequal logits. A power of two near the scale then ranks the keys alike, and its products are exact.
    """
    logits = product(largest, scale)
    power = (scale.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    is_huge = (tl.abs(logits) > 2.0**26) & (logits != -INF)
    return tl.where(is_huge, power, scale), tl.where(is_huge, largest * power + (base - logits), base)


@triton.jit
def add_block(maxima, sums, output, scores, scale, values, FACTOR: tl.constexpr):
    if SOFTMAX:
        largest = tl.max(scores, 1)
        new_maxima = tl.maximum(maxima, largest if HOOKED else product(largest, scale))
        base = tl.where(new_maxima == -INF, 0.0, new_maxima)
        if HOOKED:
            weights = tl.exp2((scores - base[:, None]) * TO_BASE_2)
        else:
            factors, offsets = exact_for_huge(largest, scale, base)
            weights = tl.exp2(scores * factors[:, None] - offsets[:, None])
        shrink = tl.exp2((maxima - base) * TO_BASE_2)
        maxima, sums = new_maxima, sums * shrink + tl.sum(weights, 1)
        output = tl.dot(as_factor(narrow(weights, FACTOR), FACTOR), values, output * shrink[:, None])
    else:
        weights = tl.where(scores == -INF, 0.0, scores)
        output = tl.dot(as_factor(narrow(weights, FACTOR), FACTOR), values, output)
    return maxima, sums, output


@triton.jit
def end_rows(maxima, sums, output, value_scale, splits):
    """The outputs, and their base-2 maxima and sums. Those stay apart, since a huge maximum would swallow the sum."""
    if SOFTMAX:
        output *= tl.where(sums == 0, 0.0, value_scale / sums)[:, None]
        maxima *= TO_BASE_2
    else:  # the merge takes the mean of splits that weigh the same
        output, maxima = output * (value_scale * splits), tl.full([BLOCK_ROWS], 0.0, tl.float32)
    return output, maxima, sums
