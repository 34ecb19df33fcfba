// How a hook reads a tensor. Outside it, no memory is touched, and a float is NaN.
#pragma once
#include "hooks/instructions.cuh"

namespace hook {

// A negative index counts from the end. As an unsigned number it is huge, so the smaller of the two is the one meant.
DEVICE int wrapped(int index, int size) { return ::min(u32(index), u32(index) + u32(size)); }
DEVICE i64 wrapped(i64 index, i64 size) { return index + (index >> 63 & size); }

DEVICE bool is_inside(int index, int size) { return u32(index) < u32(size); }
DEVICE bool is_inside(i64 index, i64 size) { return u64(index) < u64(size); }

DEVICE u64 widened(int x) { return u32(x); }
DEVICE u64 widened(i64 x) { return x; }

// In integers, since the result may lie far outside the tensor.
template <class Index, class Stride> DEVICE const char* advanced(const char* address, Index index, Stride stride) {
  return reinterpret_cast<const char*>(reinterpret_cast<u64>(address) + widened(index) * widened(stride));
}

DEVICE bool load_bool(const char* address, bool inside) { return load_u8(address, inside, 0); }
DEVICE int load_uint8(const char* address, bool inside) { return load_u8(address, inside, 0); }
DEVICE int load_int8(const char* address, bool inside) { return load_s8(address, inside, 0); }
DEVICE int load_int16(const char* address, bool inside) { return load_s16(address, inside, 0); }
DEVICE int load_int32(const char* address, bool inside) { return load_s32(address, inside, 0); }
DEVICE i64 load_int64(const char* address, bool inside) { return load_s64(address, inside, 0); }

// 0x7fff is NaN in both 16-bit formats.
DEVICE float load_float16(const char* address, bool inside) { return from_float16(load_u16(address, inside, 0x7fff)); }
DEVICE float load_bfloat16(const char* address, bool inside) {
  return __uint_as_float(load_u16(address, inside, 0x7fff) << 16);
}
DEVICE float load_float32(const char* address, bool inside) {
  return load_f32(address, inside, __uint_as_float(0x7fffffff));
}

}  // namespace hook
