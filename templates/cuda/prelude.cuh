// Types and arithmetic that everything else uses. NVRTC has no headers, so there is no <cstdint> or <cuda_bf16.h>.
#pragma once

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

enum class Type { bf16, f16, e4m3, f32 };
enum class Mask { full, causal, local };
enum class Loader { tma, paged_tma, gather };

struct alignas(128) TensorMap {
  u64 opaque[16];
};

constexpr int WARP = 32, WARPGROUP = 128;
constexpr int MAX_INT = 0x7fffffff;
constexpr float LOG2_E = 1.4426950408889634f, LN_2 = 0.6931471805599453f;

DEVICE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
DEVICE constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }
DEVICE constexpr int larger(int a, int b) { return a > b ? a : b; }
DEVICE constexpr int smaller(int a, int b) { return a < b ? a : b; }
DEVICE constexpr int clamp(int x, int low, int high) { return smaller(larger(x, low), high); }
DEVICE constexpr int bytes_of(Type type) { return type == Type::f32 ? 4 : type == Type::e4m3 ? 1 : 2; }
DEVICE float minus_infinity() { return __int_as_float(0xff800000); }
DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// From `begin` up to, but not including, `end`.
struct Range {
  int begin, end;

  DEVICE int size() const { return end - begin; }
};

// Division by a number that the host knows, as a multiplication and a shift. The dividend must be below 2^31.
struct Divisor {
  u64 code;  // the multiplier, with the shift above it

  DEVICE int quotient(u32 dividend) const { return u64(dividend) * u32(code) >> u32(code >> 32); }
};
