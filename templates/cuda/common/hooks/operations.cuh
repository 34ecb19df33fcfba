// The operations of jitattn/hooks/ir/operations.py, with torch's meaning.
// Integers wrap, so they are worked on as unsigned ones.
#pragma once
#include "common/hooks/instructions.cuh"

namespace hook {

DEVICE u32 bits(int x) { return x; }
DEVICE u64 bits(i64 x) { return x; }
DEVICE float bits(float x) { return x; }

template <class T> DEVICE T add(T a, T b) { return bits(a) + bits(b); }
template <class T> DEVICE T sub(T a, T b) { return bits(a) - bits(b); }
template <class T> DEVICE T mul(T a, T b) { return bits(a) * bits(b); }
template <class T> DEVICE T neg(T x) { return -bits(x); }
template <class T> DEVICE T abs(T x) { return x < 0 ? neg(x) : x; }
DEVICE float abs(float x) { return fabsf(x); }
template <class T> DEVICE T min(T a, T b) { return a < b ? a : b; }
template <class T> DEVICE T max(T a, T b) { return a > b ? a : b; }

// Without these, two bools would give an int.
template <class T> DEVICE T both(T a, T b) { return a & b; }
template <class T> DEVICE T either(T a, T b) { return a | b; }
template <class T> DEVICE T just_one(T a, T b) { return a ^ b; }
template <class T> DEVICE T invert(T x) { return ~x; }
DEVICE bool invert(bool x) { return !x; }

// A count that is negative or too large shifts every bit out.
template <class T> DEVICE T shift_left(T x, T count) { return bits(count) < 8 * sizeof(T) ? bits(x) << count : 0; }
template <class T> DEVICE T shift_right(T x, T count) { return x >> min(bits(count), bits(T(8 * sizeof(T) - 1))); }

// Whoever divides by zero drops the result.
template <class T> DEVICE T trunc_divide(T a, T b) {
  const T quotient = bits(abs(a)) / bits(b ? abs(b) : 1);
  return (a ^ b) < 0 ? neg(quotient) : quotient;
}

template <class T> DEVICE T floor_divide(T a, T b) {
  const T below_zero = -T(b < 0 ? a > 0 : a < 0);  // all ones, or none
  return (bits(abs(a)) + below_zero) / bits(b ? abs(b) : 1) ^ below_zero;
}

template <class T> DEVICE T integer_pow(T base, T exponent) {
  T result = exponent >= 0 || abs(base) == 1;
  ROLLED for (auto rest = bits(exponent); rest; rest >>= 1, base = mul(base, base)) {
    if (rest & 1) result = mul(result, base);
  }
  return result;
}

// Rounds as IEEE division does, for divisors below 2^126. __fdiv_rn would branch to a subroutine at every score.
DEVICE float div(float a, float b) {
  const float guess = reciprocal_approx(b), inverse = fmaf(fmaf(-b, guess, 1), guess, guess);
  const float near = __fmul_rn(a, inverse), quotient = fmaf(fmaf(-b, near, a), inverse, near);
  return quotient == quotient ? quotient : a * guess;  // a zero or an infinity makes NaN of the corrections
}

// The same angle between -pi and pi, where __sinf and __cosf are good. sinf would take local memory for this.
DEVICE float reduced(float angle) {
  const double turns = angle * 0.15915494309189535;
  return (turns - rint(turns)) * 6.283185307179586;
}

DEVICE float as_float16(float x) { return from_float16(pack<Type::f16>(x, 0)); }
DEVICE float as_bfloat16(float x) { return __uint_as_float(pack<Type::bf16>(0, x)); }

}  // namespace hook
