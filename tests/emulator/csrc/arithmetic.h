// Instructions that touch only one thread's registers. Approximate functions are computed exactly.
#pragma once
#include "floats.h"

#define FORMULA(result) [](double a, double b, double c) -> double { return result; }

inline Step float_step(const Opcode& op) {
  static const std::map<std::string, double (*)(double, double, double)> formulas = {
      {"add", FORMULA(a + b)},
      {"sub", FORMULA(a - b)},
      {"mul", FORMULA(a * b)},
      {"fma", FORMULA(std::fma(a, b, c))},
      {"div", FORMULA(a / b)},
      {"abs", FORMULA(std::fabs(a))},
      {"neg", FORMULA(-a)},
      {"min", FORMULA(std::fmin(a, b))},
      {"max", FORMULA(std::fmax(a, b))},
      {"min.NaN", FORMULA(std::isnan(a) || a < b ? a : b)},
      {"max.NaN", FORMULA(std::isnan(a) || a > b ? a : b)},
      {"copysign", FORMULA(std::copysign(b, a))},
      {"rcp", FORMULA(1 / a)},
      {"sqrt", FORMULA(std::sqrt(a))},
      {"rsqrt", FORMULA(1 / std::sqrt(a))},
      {"ex2", FORMULA(std::exp2(a))},
      {"lg2", FORMULA(std::log2(a))},
      {"tanh", FORMULA(std::tanh(a))},
      {"sin", FORMULA(std::sin(a))},
      {"cos", FORMULA(std::cos(a))},
  };
  const auto found = formulas.find(op.name() + (op.has("NaN") ? ".NaN" : ""));
  if (found == formulas.end() || op.has("sat")) return {};
  return {[formula = found->second, type = op.types[0], mode = rounding_of(op), ftz = op.has("ftz"), d = op.slot(0),
           a = op.slot(1), b = op.slot(2), c = op.slot(3)](Thread& t) {
    u64 result = 0;
    for (int shift = 0; shift < type.count * type.bits; shift += type.bits) {
      const auto in = [&](int slot) { return flushed(value_of(t.r[slot] >> shift, type), ftz); };
      result |= bits_of(flushed(formula(in(a), in(b), in(c)), ftz), type, mode) << shift;
    }
    t.r[d] = result;
  }};
}

inline u64 low_bits(u64 count) { return count >= 64 ? ~0ull : (1ull << count) - 1; }
inline bool less(u64 a, u64 b, Type type) { return type.kind == Type::SIGNED ? i64(a) < i64(b) : a < b; }
inline __int128 wide(u64 a, Type type) { return type.kind == Type::SIGNED ? __int128(i64(a)) : __int128(a); }

inline u64 permuted_bytes(u64 bytes, u32 selectors) {
  u32 result = 0;
  for (int i = 0; i < 4; i++) {
    const int selector = selectors >> 4 * i & 15, byte = bytes >> 8 * (selector & 7) & 0xff;
    result |= u32(selector & 8 ? byte / 128 * 0xff : byte) << 8 * i;
  }
  return result;
}

inline u64 reversed(u64 x, int bits) {
  u64 result = 0;
  for (int i = 0; i < bits; i++) result |= (x >> i & 1) << (bits - 1 - i);
  return result;
}

#undef FORMULA
#define FORMULA(result) [](u64 a, u64 b, u64 c, u64 e, Type type) -> u64 { return result; }

// `a` and `b` arrive extended from the instruction's type.
inline Step integer_step(const Opcode& op) {
  static const std::map<std::string, u64 (*)(u64, u64, u64, u64, Type)> formulas = {
      {"add", FORMULA(a + b)},
      {"sub", FORMULA(a - b)},
      {"mul.lo", FORMULA(a * b)},
      {"mul.wide", FORMULA(a * b)},
      {"mul.hi", FORMULA((unsigned __int128)(wide(a, type)) * wide(b, type) >> type.bits)},
      {"mad.lo", FORMULA(a * b + c)},
      {"mad.wide", FORMULA(a * b + c)},
      {"div", FORMULA(b ? wide(a, type) / wide(b, type) : -1)},
      {"rem", FORMULA(b ? wide(a, type) % wide(b, type) : -1)},
      {"abs", FORMULA(i64(a) < 0 ? -a : a)},
      {"neg", FORMULA(-a)},
      {"min", FORMULA(less(a, b, type) ? a : b)},
      {"max", FORMULA(less(a, b, type) ? b : a)},
      {"and", FORMULA(a & b)},
      {"or", FORMULA(a | b)},
      {"xor", FORMULA(a ^ b)},
      {"not", FORMULA(type.extended(~a))},
      {"shl", FORMULA(u32(b) < 64 ? a << u32(b) : 0)},
      {"shr", FORMULA(wide(a, type) >> std::min(u32(b), 64u))},
      {"shf.l.wrap", FORMULA((b << 32 | a) << c % 32 >> 32)},
      {"shf.r.wrap", FORMULA((b << 32 | a) >> c % 32)},
      {"popc", FORMULA(__builtin_popcountll(a))},
      {"clz", FORMULA(a ? __builtin_clzll(a) + type.bits - 64 : type.bits)},
      {"bfind.shiftamt", FORMULA(a ? __builtin_clzll(a) + type.bits - 64 : -1)},
      {"brev", FORMULA(reversed(a, type.bits))},
      {"bfe", FORMULA((Type{type.kind, u8(c)}.extended(wide(a, type) >> u8(b))))},
      {"bfi", FORMULA((b & ~(low_bits(u8(e)) << u8(c))) | (a & low_bits(u8(e))) << u8(c))},
      {"bmsk.clamp", FORMULA(low_bits(b) << a)},
      {"prmt", FORMULA(permuted_bytes(b << 32 | a, c))},
  };
  const auto found = formulas.find(op.text.substr(0, op.text.rfind('.')));
  if (found == formulas.end()) return {};
  return {[formula = found->second, type = op.types[0], d = op.slot(0), a = op.slot(1), b = op.slot(2), c = op.slot(3),
           e = op.slot(4)](Thread& t) {
    t.r[d] = formula(type.extended(t.r[a]), type.extended(t.r[b]), t.r[c], t.r[e], type);
  }};
}
#undef FORMULA

inline Step comparison(const Opcode& op) {
  enum { LESS = 1, EQUAL = 2, GREATER = 4, UNORDERED = 8 };
  static const std::map<std::string, int> outcomes = {
      {"lt", LESS},    {"le", LESS | EQUAL},    {"eq", EQUAL},      {"ne", LESS | GREATER},
      {"gt", GREATER}, {"ge", GREATER | EQUAL}, {"nan", UNORDERED}, {"num", LESS | EQUAL | GREATER}};
  const std::string& name = op.parts[1];
  const bool or_unordered = name.back() == 'u';
  const auto found = outcomes.find(or_unordered ? name.substr(0, 2) : name);
  if (found == outcomes.end() || op.slots.size() != 3) return {};
  return {[wanted = found->second | or_unordered * UNORDERED, type = op.types[0], ftz = op.has("ftz"), d = op.slot(0),
           a = op.slot(1), b = op.slot(2)](Thread& t) {
    const auto outcome = [](auto x, auto y) { return x < y ? LESS : x == y ? EQUAL : x > y ? GREATER : UNORDERED; };
    const auto real = [&](int slot) { return flushed(value_of(t.r[slot], type), ftz); };
    const auto whole = [&](int slot) { return wide(type.extended(t.r[slot]), type); };
    t.r[d] = (wanted & (type.is_float() ? outcome(real(a), real(b)) : outcome(whole(a), whole(b)))) != 0;
  }};
}

inline u64 to_integer(double value, Type type) {
  const bool is_signed = type.kind == Type::SIGNED;
  const u64 largest = low_bits(type.bits - is_signed), least = is_signed ? ~largest : 0;
  if (std::isnan(value)) return 0;
  return value >= double(largest) ? largest : value <= double(i64(least)) ? least : u64(__int128(value));
}

inline Step conversion(const Opcode& op) {
  const Type to = op.types[0], from = op.types[1];
  const int d = op.slot(0), a = op.slot(1), b = op.slot(2);
  if (!to.is_float() && !from.is_float()) {
    return op.has("sat") ? Step{} : Step{[=](Thread& t) { t.r[d] = to.extended(from.extended(t.r[a])); }};
  }
  const bool to_whole = op.has("rni") || op.has("rzi") || op.has("rmi") || op.has("rpi");
  return {[=, mode = rounding_of(op), saturates = op.has("sat"), ftz = op.has("ftz")](Thread& t) {
    const auto converted = [&](u64 bits) {
      double x = flushed(value_of(bits, from), ftz);
      if (to_whole) x = std::array{std::nearbyint(x), std::trunc(x), std::floor(x), std::ceil(x)}[int(mode)];
      if (!to.is_float()) return to_integer(x, to);
      return bits_of(saturates ? std::fmin(std::fmax(x, 0), 1) : x, to, mode);
    };
    if (to.count == 1) t.r[d] = converted(t.r[a]);
    else if (from.count == 2) t.r[d] = converted(t.r[a] >> from.bits) << to.bits | converted(t.r[a]);
    else t.r[d] = converted(t.r[a]) << to.bits | converted(t.r[b]);
  }};
}

inline Step arithmetic_step(const Opcode& op) {
  if (op.types.empty()) return {};
  const Type type = op.types[0];
  const int d = op.slot(0), a = op.slot(1), b = op.slot(2), c = op.slot(3), pieces = op.slots.size() - 1;
  if (op.name() == "mov") return {[=](Thread& t) { t.r[d] = t.r[a]; }};
  if (op.name() == "selp") return {[=](Thread& t) { t.r[d] = t.r[t.r[c] ? a : b]; }};
  if (op.name() == "pack") {
    return {[=, slots = op.slots, bits = type.bits / pieces](Thread& t) {
      u64 whole = 0;
      for (int i = 0; i < pieces; i++) whole |= (t.r[slots[1 + i]] & low_bits(bits)) << i * bits;
      t.r[d] = whole;
    }};
  }
  if (op.name() == "unpack") {
    return {[=, slots = op.slots, bits = type.bits / pieces](Thread& t) {
      for (int i = 0; i < pieces; i++) t.r[slots[i]] = t.r[slots[pieces]] >> i * bits;
    }};
  }
  if (op.name() == "setp") return comparison(op);
  if (op.name() == "cvt") return conversion(op);
  return type.is_float() ? float_step(op) : integer_step(op);
}
