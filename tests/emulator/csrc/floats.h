// Every float format, by way of double.
#pragma once
#include "machine.h"

enum class Rounding { nearest, zero, down, up };

struct Format {
  int mantissa, bias;
  double largest;
};
constexpr Format F16{10, 15, 65504}, BF16{7, 127, 0x1.fep127}, E4M3{3, 7, 448};

inline float decode_small(u32 x, int bits, Format format) {
  const u32 magnitude = x & ((1 << (bits - 1)) - 1);
  const int exponent = magnitude >> format.mantissa, one = 1 << format.mantissa, fraction = magnitude % one;
  double value =
      std::ldexp(exponent ? one + fraction : fraction, std::max(exponent, 1) - format.bias - format.mantissa);
  if (value > format.largest) value = fraction ? NAN : INFINITY;
  return x >> (bits - 1) & 1 ? -value : value;
}

inline u32 encode_small(double value, int bits, Format format) {
  if (std::isnan(value)) return (1 << (bits - 1)) - 1;
  const double most = std::max<double>(std::ldexp(2, format.bias), format.largest);  // infinity, if the format has it
  const double magnitude = std::min(std::fabs(value), most);
  const int exponent = std::max(magnitude ? std::ilogb(magnitude) : -format.bias, 1 - format.bias);
  const u32 steps = std::nearbyint(std::ldexp(magnitude, format.mantissa - exponent));
  return u32(std::signbit(value)) << (bits - 1) | (((exponent + format.bias - 1) << format.mantissa) + steps);
}

inline std::vector<float> table_of(int bits, Format format) {
  std::vector<float> table(1 << bits);
  for (u32 x = 0; x < table.size(); x++) table[x] = decode_small(x, bits, format);
  return table;
}
inline const std::vector<float> F16_VALUES = table_of(16, F16), E4M3_VALUES = table_of(8, E4M3);

inline double value_of(u64 x, Type type) {
  switch (type.kind) {
    case Type::F32: return bit_cast<float>(x);
    case Type::BF16: return bit_cast<float>(x << 16);
    case Type::F16: return F16_VALUES[x & 0xffff];
    case Type::E4M3: return E4M3_VALUES[x & 0xff];
    case Type::F64: return bit_cast<double>(x);
    case Type::SIGNED: return i64(type.extended(x));
    default: return type.extended(x);
  }
}

inline float to_float(double value, Rounding mode) {
  const float near = value;
  if (mode == Rounding::zero) mode = value < 0 ? Rounding::up : Rounding::down;
  if (mode == Rounding::down && near > value) return std::nextafter(near, -INFINITY);
  return mode == Rounding::up && near < value ? std::nextafter(near, INFINITY) : near;
}

inline u64 bits_of(double value, Type type, Rounding mode = Rounding::nearest) {
  switch (type.kind) {
    case Type::F32: return bit_cast<u32>(to_float(value, mode));
    case Type::BF16: return encode_small(value, 16, BF16);
    case Type::F16: return encode_small(value, 16, F16);
    case Type::E4M3: return encode_small(value, 8, E4M3);
    case Type::F64: return bit_cast<u64>(value);
    default: throw std::runtime_error("this conversion is not emulated");
  }
}

inline Rounding rounding_of(const Opcode& op) {
  if (op.has("rz") || op.has("rzi")) return Rounding::zero;
  return op.has("rm") || op.has("rmi")   ? Rounding::down
         : op.has("rp") || op.has("rpi") ? Rounding::up
                                         : Rounding::nearest;
}

inline double flushed(double value, bool ftz) { return ftz && std::fabs(value) < 0x1p-126 ? value * 0 : value; }
