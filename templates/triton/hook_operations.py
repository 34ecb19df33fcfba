# What generated hooks call: the operations of jitattn/hooks/ir/operations.py with torch's meaning, and checked loads.
# ruff: noqa: F821
import triton
import triton.language as tl
from triton.language.extra import libdevice


def by_numpy(name, *operands):
    """The interpreter has no libdevice."""
    import numpy

    if name == "erf":
        return tl.erf(*operands)
    operands = tl.broadcast(*operands) if len(operands) == 2 else operands
    result = getattr(numpy, name)(*(operand.handle.data.astype("float64") for operand in operands))
    return tl.tensor(type(operands[0].handle)(result.astype("float32"), tl.float32), operands[0].type)


@triton.jit
def by_libdevice(name: tl.constexpr, x):
    return getattr(libdevice, name)(x)


@triton.jit
def by_libdevice_of_two(name: tl.constexpr, a, b):
    a, b = tl.broadcast(a, b)
    return getattr(libdevice, name)(a, b)


hook_library, hook_library_of_two = (by_numpy, by_numpy) if INTERPRETED else (by_libdevice, by_libdevice_of_two)


@triton.jit
def hook_truth(comparison):
    """The interpreter takes a comparison of scalars for a number, which `~` would then not make false."""
    return tl.where(comparison, True, False) if INTERPRETED else comparison


@triton.jit
def hook_mul(a, b):
    """A product that is rounded before anything is added to it."""
    return a * b if INTERPRETED else hook_library_of_two("mul_rn", a, b)


@triton.jit
def hook_pow(a, b):
    return hook_library_of_two("power" if INTERPRETED else "pow", a, b)


@triton.jit
def hook_as_bfloat16(x):
    return tl.where(x != x, x, upcast(downcast(x, tl.bfloat16))) if INTERPRETED else x.to(tl.bfloat16).to(tl.float32)


@triton.jit
def unsigned(x):
    return x.to(tl.uint32 if x.dtype == tl.int32 else tl.uint64, bitcast=True)


@triton.jit
def hook_shift_left(x, count):
    """A count that is negative or too large shifts every bit out."""
    LAST: tl.constexpr = x.dtype.primitive_bitwidth - 1
    return tl.where(unsigned(count) <= LAST, x << (count & LAST), 0)


@triton.jit
def hook_shift_right(x, count):
    LAST: tl.constexpr = x.dtype.primitive_bitwidth - 1
    return x >> tl.where(unsigned(count) <= LAST, count, LAST)


@triton.jit
def divided_by_magnitude(magnitude, b):
    """Whoever divides by zero drops the result."""
    return (unsigned(magnitude) // unsigned(tl.where(b == 0, 1, tl.abs(b)))).to(b.dtype, bitcast=True)


@triton.jit
def hook_trunc_divide(a, b):
    quotient = divided_by_magnitude(tl.abs(a), b)
    return tl.where((a ^ b) < 0, -quotient, quotient)


@triton.jit
def hook_floor_divide(a, b):
    below_zero = -tl.where(b < 0, a > 0, a < 0).to(a.dtype)  # all ones, or none
    return divided_by_magnitude(tl.abs(a) + below_zero, b) ^ below_zero


@triton.jit
def hook_integer_pow(base, exponent):
    base, exponent = tl.broadcast(base, exponent)
    result = ((exponent >= 0) | (tl.abs(base) == 1)).to(base.dtype)
    for _ in range(base.dtype.primitive_bitwidth):
        result *= tl.where((exponent & 1) != 0, base, 1)
        base, exponent = base * base, exponent >> 1
    return result


@triton.jit
def hook_wrapped(index, size):
    """A negative index counts from the end. As an unsigned number it is huge, so the smaller is the one meant."""
    return tl.minimum(unsigned(index), unsigned(index + size)).to(index.dtype, bitcast=True)


@triton.jit
def hook_is_inside(index, size):
    return hook_truth(unsigned(index) < unsigned(size))


@triton.constexpr_function
def predicated_load(stored, otherwise):
    bits, sign = stored.primitive_bitwidth, "s" if stored.is_int_signed() else "u"
    steps = f"setp.ne.b32 p, $2, 0; mov.b{max(bits, 32)} $0, {otherwise}; @p ld.global.nc.{sign}{bits} $0, [$1];"
    return "{ .reg .pred p; " + steps + " }"


@triton.jit
def load_each_pair(address, is_inside, stored: tl.constexpr, otherwise: tl.constexpr):
    """`tl.load` would pick a layout of its own, and Triton would then do much of the softmax in both."""
    return tl.inline_asm_elementwise(
        predicated_load(stored, otherwise),
        "=l,l,r" if stored == tl.int64 else "=r,l,r",
        [address.to(tl.int64), is_inside.to(tl.int32)],
        tl.int64 if stored == tl.int64 else tl.int32,
        is_pure=True,
        pack=1,
    )


@triton.jit
def load_integer(address, is_inside, stored: tl.constexpr, otherwise: tl.constexpr):
    if not INTERPRETED and len(address.shape) == 2 and address.shape[0] > 1 and address.shape[1] > 1:
        value = load_each_pair(address, is_inside, stored, otherwise)
    else:
        value = tl.load(address.to(tl.pointer_type(stored)), is_inside, otherwise)
    return value.to(tl.int64 if stored == tl.int64 else tl.int32)


@triton.jit
def hook_load(address, is_inside, dtype: tl.constexpr):
    """Outside the tensor no memory is touched, and a float is NaN: 0x7FFF is one in both 16-bit formats."""
    if dtype == tl.int1:
        value = hook_truth(load_integer(address, is_inside, tl.uint8, 0) != 0)
    elif dtype == tl.float32:
        value = load_integer(address, is_inside, tl.int32, 0x7FFFFFFF).to(dtype, bitcast=True)
    elif dtype == tl.float16 or dtype == tl.bfloat16:
        value = upcast(load_integer(address, is_inside, tl.int16, 0x7FFF).to(tl.int16).to(dtype, bitcast=True))
    else:
        value = load_integer(address, is_inside, dtype, 0)
    return value
