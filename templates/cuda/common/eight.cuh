// Eight adjacent numbers of a head, which one thread loads or stores at once.
#pragma once
#include "ptx/math.cuh"

// Rounds to nearest even and saturates. An A100 has no instruction for it.
DEVICE u32 to_e4m3(float x) {
  const float magnitude = fminf(fabsf(x), 448);
  const u32 bits = __float_as_uint(magnitude), normal = (bits + 0x7ffff + (bits >> 20 & 1) >> 20) - (127 - 7 << 3);
  // The last place of 2^14 is worth 2^-9, as a subnormal's is, so the addition does the rounding.
  const u32 subnormal = __float_as_uint(magnitude + 0x1p14f) & 0xf;
  return __float_as_uint(x) >> 24 & 0x80 | (x != x ? 0x7f : magnitude < 0x1p-6f ? subnormal : normal);
}

DEVICE u32 pack_e4m3(float low, float high) {
  u16 pair;
  if constexpr (CAPABILITY >= 89) asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  else pair = to_e4m3(low) | to_e4m3(high) << 8;
  return pair;
}

template <Type TYPE> struct alignas(8 * bytes_of(TYPE)) Eight {
  u32 words[2 * bytes_of(TYPE)];

  DEVICE static const Eight& at(const char* head, int index) { return reinterpret_cast<const Eight*>(head)[index]; }
  DEVICE static Eight& at(char* head, int index) { return reinterpret_cast<Eight*>(head)[index]; }

  DEVICE static Eight of(const float (&x)[8]) {
    Eight rounded = {};
    UNROLL for (int i = 0; i < 8; i += 2) {
      if constexpr (TYPE == Type::e4m3) rounded.words[i / 4] |= pack_e4m3(x[i], x[i + 1]) << i % 4 * 8;
      else rounded.words[i / 2] = pack<TYPE>(x[i], x[i + 1]);
    }
    return rounded;
  }

  DEVICE float operator[](int i) const {
    const u32 pair = TYPE == Type::e4m3 ? upcast_to_f16(words[i / 4], i / 2 % 2) : words[i / 2];
    const float2 both = TYPE == Type::bf16 ? unpack_bf16(pair) : unpack_f16(pair);
    return i % 2 ? both.y : both.x;
  }
};
