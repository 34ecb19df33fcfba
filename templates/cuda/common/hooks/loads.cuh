// How a hook reads a tensor, without ever touching memory outside it.
//
// A load that a row or a key shares has its indices clamped, since the compiler merges no predicated loads. One of a
// single pair is predicated, which holds fewer registers while it is in flight.
#pragma once
#include "common/hooks/operations.cuh"

namespace hook {

// A negative index counts from the end. As an unsigned number it is huge, so the smaller of the two is the one meant.
DEVICE int wrapped(int index, int size) { return ::min(u32(index), u32(opaque(add(index, size)))); }
DEVICE i64 wrapped(i64 index, i64 size) { return index + (index >> 63 & size); }

DEVICE bool is_inside(int index, int size) { return u32(index) < u32(size); }
DEVICE bool is_inside(i64 index, i64 size) { return u64(index) < u64(size); }

DEVICE int clamped(int index, int size) { return ::min(u32(index), u32(size) - 1); }
DEVICE i64 clamped(i64 index, i64 size) { return ::min(u64(index), u64(size) - 1); }

// An empty tensor has no element to clamp to. Its strides are 0, and any other memory will do.
DEVICE const char* origin(const char* tensor, bool is_empty, const void* other) {
  return is_empty ? static_cast<const char*>(other) : tensor;
}

template <class Index, class Stride> DEVICE const char* advanced(const char* address, Index index, Stride stride) {
  return opaque(address) + u64(bits(index)) * bits(stride);
}

struct Always {};

template <class T> DEVICE auto load(const char* address, Always, float = 0) {
  return __ldg(reinterpret_cast<const T*>(address));
}

template <class T> DEVICE auto load(const char* address, bool wanted, decltype(+T()) otherwise = 0) {
  return load_if(wanted, reinterpret_cast<const T*>(address), otherwise);
}

// `wanted` is a bool, or Always. A float that is not wanted is NaN, as 0x7fff is in both 16-bit formats.
template <class W> DEVICE bool load_bool(const char* at, W wanted) { return load<u8>(at, wanted); }
template <class W> DEVICE int load_uint8(const char* at, W wanted) { return load<u8>(at, wanted); }
template <class W> DEVICE int load_int8(const char* at, W wanted) { return load<i8>(at, wanted); }
template <class W> DEVICE int load_int16(const char* at, W wanted) { return load<short>(at, wanted); }
template <class W> DEVICE int load_int32(const char* at, W wanted) { return load<int>(at, wanted); }
template <class W> DEVICE i64 load_int64(const char* at, W wanted) { return load<i64>(at, wanted); }
template <class W> DEVICE float load_float16(const char* at, W wanted) {
  return from_float16(load<u16>(at, wanted, 0x7fff));
}
template <class W> DEVICE float load_bfloat16(const char* at, W wanted) {
  return __uint_as_float(u32(load<u16>(at, wanted, 0x7fff)) << 16);
}
template <class W> DEVICE float load_float32(const char* at, W wanted) {
  return load<float>(at, wanted, __uint_as_float(0x7fffffff));
}

}  // namespace hook
