# Conversions between the stored number formats and float32. e4m3 travels as uint8, since sm_80 has no such type.
# ruff: noqa: F821
import triton
import triton.language as tl

# The interpreter multiplies bfloat16 wrongly, truncates to it, and runs no assembly.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

INF = tl.constexpr(float("inf"))
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def e4m3_to_float16(bits):
    if CAPABILITY >= 89:
        value = bits.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        # Moved into float16's fields, every value is 2^8 times too small, the subnormal ones included.
        wide = bits.to(tl.uint16)
        magnitude = wide & 0x7F
        moved = tl.where(magnitude == 0x7F, 0x7E00, ((wide & 0x80) << 8) | (magnitude << 7))
        value = moved.to(tl.uint16).to(tl.float16, bitcast=True) * 256.0
    return value


@triton.jit
def float32_to_e4m3(x):
    """Rounds to nearest even, and saturates."""
    sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
    magnitude = tl.minimum(tl.abs(x), 448.0)
    bits = magnitude.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - 7) << 3)
    # The last place of 2^14 is worth 2^-9, as a subnormal's is, so the addition does the rounding.
    subnormal = (magnitude + 16384.0).to(tl.int32, bitcast=True) & 0xF
    return (sign | tl.where(x != x, 0x7F, tl.where(magnitude < 2.0**-6, subnormal, normal))).to(tl.uint8)


@triton.jit
def upcast(x):
    if x.dtype == tl.uint8:
        value = e4m3_to_float16(x).to(tl.float32)
    elif INTERPRETED and x.dtype == tl.bfloat16:
        value = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        value = x.to(tl.float32)
    return value


@triton.jit
def downcast(x, dtype: tl.constexpr):
    if dtype == tl.uint8:
        value = float32_to_e4m3(x)
    elif INTERPRETED and dtype == tl.bfloat16:
        bits = tl.where(x != x, 0x7FC00000, x.to(tl.uint32, bitcast=True))  # rounding could carry a NaN into the sign
        value = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        value = x.to(dtype)
    return value


@triton.jit
def as_operand(x, dtype: tl.constexpr):
    """Stored numbers as an operand of `tl.dot`, with no rounding. `dtype` is the 16-bit type that it multiplies in."""
    if INTERPRETED:
        value = upcast(x)
    elif x.dtype == tl.uint8:
        value = e4m3_to_float16(x).to(dtype)
        if UPCAST_ONCE:
            # Triton moves nothing across impure assembly. Left alone, it has each warp upcast all that it multiplies.
            value = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [value], value.dtype, is_pure=False, pack=2)
    else:
        value = x
    return value


@triton.jit
def product(a, b):
    """It is rounded before anything is added to it."""
    if INTERPRETED:
        value = a * b
    else:
        value = tl.inline_asm_elementwise("mul.rn.f32 $0, $1, $2;", "=f,f,f", [a, b], tl.float32, is_pure=True, pack=1)
    return value


@triton.jit
def tanh(x):
    if INTERPRETED:
        value = (1 - 2 / (tl.exp(2 * x.to(tl.float64)) + 1)).to(tl.float32)
    else:
        value = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
    return value
