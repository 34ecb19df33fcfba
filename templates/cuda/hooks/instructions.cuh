// All the assembly of the hooks. None of it is volatile, so equal calls merge, and unused ones vanish.
#pragma once
#include "ptx/math.cuh"

// NVIDIA's libdevice, which torch's own kernels call too. Fast math replaces logf and the like, but not these.
extern "C" {
__device__ float __nv_expf(float), __nv_exp2f(float), __nv_expm1f(float), __nv_powf(float, float);
__device__ float __nv_logf(float), __nv_log2f(float), __nv_log10f(float), __nv_log1pf(float);
__device__ float __nv_sinf(float), __nv_cosf(float), __nv_erff(float), __nv_tanhf(float), __nv_fmodf(float, float);
}

namespace hook {

// A predicated load. For `wanted ? *address : otherwise`, the compiler would branch around every single one.
#define LOAD_IF(NAME, T, SUFFIX, REGISTER)                                         \
  DEVICE T NAME(const char* address, bool wanted, T otherwise) {                   \
    asm("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.nc." SUFFIX " %0, [%1]; }" \
        : "+" REGISTER(otherwise)                                                  \
        : "l"(address), "r"(int(wanted)));                                         \
    return otherwise;                                                              \
  }
LOAD_IF(load_u8, int, "u8", "r")
LOAD_IF(load_s8, int, "s8", "r")
LOAD_IF(load_u16, int, "u16", "r")
LOAD_IF(load_s16, int, "s16", "r")
LOAD_IF(load_s32, int, "s32", "r")
LOAD_IF(load_s64, i64, "s64", "l")
LOAD_IF(load_f32, float, "f32", "f")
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
