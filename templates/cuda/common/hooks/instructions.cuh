// All the assembly of the hooks.
#pragma once
#include "ptx/math.cuh"

// NVIDIA's libdevice, which torch's own kernels call too. Fast math replaces logf and the like, but not these.
extern "C" {
__device__ float __nv_expf(float), __nv_exp2f(float), __nv_expm1f(float), __nv_powf(float, float);
__device__ float __nv_logf(float), __nv_log2f(float), __nv_log10f(float), __nv_log1pf(float);
__device__ float __nv_sinf(float), __nv_cosf(float), __nv_erff(float), __nv_tanhf(float), __nv_fmodf(float, float);
}

namespace hook {

using u8 = unsigned char;
using i8 = signed char;

// Hides how a value came about. The compiler would otherwise move a key's constant offset into the part of a sum that
// is fixed for the row, and then keep 64 such parts in registers.
DEVICE int opaque(int x) {
  asm("" : "+r"(x));
  return x;
}

DEVICE const char* opaque(const char* x) {
  asm("" : "+l"(x));
  return x;
}

// A predicated load. For `wanted ? *address : otherwise`, the compiler would branch around every single one.
template <class T> DEVICE auto load_if(bool wanted, const T* address, decltype(+T()) otherwise);

#define LOAD_IF(T, SUFFIX, REGISTER)                                                         \
  template <> DEVICE auto load_if(bool wanted, const T* address, decltype(+T()) otherwise) { \
    asm("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.nc." SUFFIX " %0, [%1]; }"       \
        : "+" REGISTER(otherwise)                                                            \
        : "l"(address), "r"(int(wanted)));                                                   \
    return otherwise;                                                                        \
  }
LOAD_IF(u8, "u8", "r")
LOAD_IF(i8, "s8", "r")
LOAD_IF(u16, "u16", "r")
LOAD_IF(short, "s16", "r")
LOAD_IF(int, "s32", "r")
LOAD_IF(i64, "s64", "l")
LOAD_IF(float, "f32", "f")
#undef LOAD_IF

// Unlike fminf and fmaxf, they keep a NaN.
DEVICE float min(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

DEVICE float max(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

DEVICE float from_float16(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

}  // namespace hook
