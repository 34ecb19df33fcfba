// Stands in for the template of this name, and for all else that needs a GPU, so that g++ can build generated hooks.
#pragma once
#include <bit>
#include <cmath>
#include <initializer_list>

#define __device__
#define __forceinline__ inline
inline float __int_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
unsigned long __cvta_generic_to_shared(const void*);
#include "prelude.cuh"

// The memory that a hook may read, and how often it has read any other.
struct Region {
  u64 begin, end;
};
inline const Region* regions;
inline int faults;

template <class T> T __ldg(const T* address) {
  for (const Region* region = regions; region->end; region++) {
    if (region->begin <= u64(address) && u64(address) <= region->end - sizeof(T)) return *address;
  }
  return faults++;
}

template <class T> T min(T a, T b) { return a < b ? a : b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float reciprocal_approx(float x) { return std::isnormal(x) ? std::nextafter(1 / x, 0.0f) : 1 / x; }

#define __expf expf
#define __logf logf
#define __log2f log2f
#define __sinf sinf
#define __cosf cosf
#define __fsqrt_rn sqrtf
#define tanh_approx tanhf
#define __nv_expf expf
#define __nv_exp2f exp2f
#define __nv_expm1f expm1f
#define __nv_powf powf
#define __nv_logf logf
#define __nv_log2f log2f
#define __nv_log10f log10f
#define __nv_log1pf log1pf
#define __nv_sinf sinf
#define __nv_cosf cosf
#define __nv_erff erff
#define __nv_tanhf tanhf
#define __nv_fmodf fmodf

template <Type TYPE> u32 pack(float low, float high) {
  const auto narrow = [](float x) -> u32 {
    if (TYPE == Type::f16) return std::bit_cast<u16>(_Float16(x));
    const u32 bits = std::bit_cast<u32>(x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return narrow(low) | narrow(high) << 16;
}

namespace hook {

using u8 = unsigned char;
using i8 = signed char;

template <class T> T opaque(T x) { return x; }
template <class T> auto load_if(bool wanted, const T* address, decltype(+T()) otherwise) {
  return wanted ? __ldg(address) : otherwise;
}

inline float min(float a, float b) { return a != a || a < b ? a : b; }
inline float max(float a, float b) { return a != a || a > b ? a : b; }
inline float from_float16(u16 bits) { return std::bit_cast<_Float16>(bits); }

}  // namespace hook
