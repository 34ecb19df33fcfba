# Rotates queries and keys as they are read. Channel c pairs with c + HEAD_DIM / 2, so each half has a block of its own.
#
# Angles are fractions of a turn in 32-bit fixed point, which wrap by themselves. In float32, the angle at position
# 100,000 would be off by a hundredth.
# ruff: noqa: F821
import triton
import triton.language as tl


@triton.jit
def rope_frequencies(first_log2, log2_ratio):
    """In turns, how far each pair rotates from one position to the next. The arguments are the bits of two float64."""
    pairs = tl.arange(0, PADDED_PAIRS).to(tl.float64)
    turns = tl.exp2(first_log2.to(tl.float64, bitcast=True) + pairs * log2_ratio.to(tl.float64, bitcast=True))
    return (turns * 2.0**32 + 0.5).to(tl.int64).to(tl.int32)


@triton.jit
def cos_and_sin(angles):
    if INTERPRETED:
        cos, sin = tl.cos(angles), tl.sin(angles)
    else:
        cos = tl.inline_asm_elementwise("cos.approx.f32 $0, $1;", "=f,f", [angles], tl.float32, is_pure=True, pack=1)
        sin = tl.inline_asm_elementwise("sin.approx.f32 $0, $1;", "=f,f", [angles], tl.float32, is_pure=True, pack=1)
    return cos, sin


@triton.jit
def load_rotated(addresses, wanted, positions, frequencies, OPERAND: tl.constexpr):
    """Both halves of some rows, as operands of `tl.dot`."""
    x = upcast(load_rows(addresses, wanted, HEAD_DIM // 2, PADDED_PAIRS))
    y = upcast(load_rows(addresses + HEAD_DIM // 2, wanted, HEAD_DIM // 2, PADDED_PAIRS))
    cos, sin = cos_and_sin((positions[:, None] * frequencies[None, :]).to(tl.float32) * (6.283185307179586 / 2**32))
    first_half = as_operand(downcast(x * cos - y * sin, OPERAND), OPERAND)
    return first_half, as_operand(downcast(x * sin + y * cos, OPERAND), OPERAND)
