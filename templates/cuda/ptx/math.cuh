// Arithmetic, the special-function unit, and conversions between number formats.
#pragma once
#include "prelude.cuh"

DEVICE float exp2_approx(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float log2_approx(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float reciprocal_approx(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float tanh_approx(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE void add_scaled(float4& to, float factor, float4 x) {
  to = {fmaf(factor, x.x, to.x), fmaf(factor, x.y, to.y), fmaf(factor, x.z, to.z), fmaf(factor, x.w, to.w)};
}

// For positive, normal numbers.
DEVICE int exponent_of(float x) { return int(__float_as_uint(x) >> 23) - 127; }
DEVICE float power_of_two(int exponent) { return __uint_as_float(exponent + 127 << 23); }

DEVICE u32 multiply_bf16(u32 pair, u32 other_pair) {
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(other_pair));
  return pair;
}

DEVICE u32 multiply_f16(u32 pair, u32 other_pair) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(other_pair));
  return pair;
}

// The lowest `count` bits. A count of 32 or more gives all of them.
DEVICE u32 low_bits(u32 count) {
  u32 bits;
  asm("bmsk.clamp.b32 %0, 0, %1;" : "=r"(bits) : "r"(count));
  return bits;
}

// Two numbers, rounded to a 16-bit type, in one register.
template <Type TYPE> DEVICE u32 pack(float low, float high) {
  static_assert(bytes_of(TYPE) == 2, "a register holds two numbers only of a 16-bit type");
  u32 pair;
  if constexpr (TYPE == Type::bf16) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Bytes 2 x half and 2 x half + 1 of four e4m3 numbers, as float16, which holds them exactly.
DEVICE u32 upcast_to_f16(u32 four, int half) {
  u32 pair;
  if constexpr (CAPABILITY >= 89) {
    u16 halves[2];  // a shift would cost an instruction
    asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(four));
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(halves[half]));
  } else {
    // Each byte is extended by its sign. Moved into float16's fields, every value is 2^8 times too small.
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(four), "r"(half ? 0xb3a2 : 0x9180));
    pair = pair << 7 & 0xbf80bf80;
    // e4m3's NaN has become the one number that overflows when multiplied by 35,840, and 0 times that is NaN again.
    constexpr u32 TWO_TO_THE_8 = 0x5c005c00, NEARLY_OVERFLOWS = 0x78607860;
    asm("fma.rn.f16x2 %0, %1, %2, %3;"
        : "=r"(pair)
        : "r"(multiply_f16(pair, NEARLY_OVERFLOWS)), "r"(0), "r"(multiply_f16(pair, TWO_TO_THE_8)));
  }
  return pair;
}

DEVICE float2 unpack_bf16(u32 pair) { return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)}; }

DEVICE float2 unpack_f16(u32 pair) {
  float2 both;
  asm("{ .reg .b16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h; }"
      : "=f"(both.x), "=f"(both.y)
      : "r"(pair));
  return both;
}

// No instruction goes from e4m3 to bfloat16.
template <Type TYPE> DEVICE u32 upcast_to(u32 four, int half) {
  const u32 pair = upcast_to_f16(four, half);
  if constexpr (TYPE == Type::f16) return pair;
  const auto [low, high] = unpack_f16(pair);
  return pack<Type::bf16>(low, high);
}

// A pair of TYPE, multiplied in float32.
template <Type TYPE, Type RESULT = TYPE> DEVICE u32 scaled_pair(u32 pair, float factor) {
  const auto [low, high] = TYPE == Type::bf16 ? unpack_bf16(pair) : unpack_f16(pair);
  return pack<RESULT>(low * factor, high * factor);
}
DEVICE u32 upcast_scaled(u32 four, int half, float scale) {
  return scaled_pair<Type::f16, Type::bf16>(upcast_to_f16(four, half), scale);
}

// An element of an array whose type is known only at run time.
DEVICE float load_as_float(const void* array, i64 index, Type type) {
  if (type == Type::f32) return static_cast<const float*>(array)[index];
  const u16 bits = static_cast<const u16*>(array)[index];
  if (type == Type::bf16) return __uint_as_float(u32(bits) << 16);
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}
