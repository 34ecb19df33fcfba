// Interval arithmetic: the values that an integer may take over a run of keys. If all of an index's lie inside its
// tensor, that run needs no check. Every operation errs on the wide side.
#pragma once
#include "common/hooks/operations.cuh"

namespace hook::span {

template <class T> struct Span {
  T least, most;
};

template <class T> DEVICE Span<T> between(T least, T most) { return {least, most}; }
template <class T> DEVICE Span<T> only(T value) { return {value, value}; }

template <class T> DEVICE Span<T> anything() {
  const T most = bits(T(-1)) >> 1;
  return {-most - 1, most};
}

// Moving or mirroring keeps a span's width, so its ends cross exactly if some of it wraps around.
template <class T> DEVICE Span<T> unless_wrapped(T least, T most) {
  return least <= most ? between(least, most) : anything<T>();
}

template <class T> DEVICE Span<T> add(Span<T> a, T b) {
  return unless_wrapped(hook::add(a.least, b), hook::add(a.most, b));
}
template <class T> DEVICE Span<T> add(T a, Span<T> b) { return add(b, a); }
template <class T> DEVICE Span<T> sub(Span<T> a, T b) { return add(a, hook::neg(b)); }
template <class T> DEVICE Span<T> sub(T a, Span<T> b) {
  return unless_wrapped(hook::sub(a, b.most), hook::sub(a, b.least));
}
template <class T> DEVICE Span<T> neg(Span<T> x) { return sub(T(0), x); }

template <class T> DEVICE Span<T> min(Span<T> a, Span<T> b) {
  return {hook::min(a.least, b.least), hook::min(a.most, b.most)};
}

template <class T> DEVICE Span<T> max(Span<T> a, Span<T> b) {
  return {hook::max(a.least, b.least), hook::max(a.most, b.most)};
}

template <class T> DEVICE Span<T> where(Span<T> a, Span<T> b) {
  return {hook::min(a.least, b.least), hook::max(a.most, b.most)};
}

// The least integer stays negative.
template <class T> DEVICE Span<T> abs(Span<T> x) {
  return x.least == anything<T>().least ? anything<T>() : max(max(x, neg(x)), only(T(0)));
}

template <class T> DEVICE Span<T> shift_right(Span<T> x, T count) {
  return {hook::shift_right(x.least, count), hook::shift_right(x.most, count)};
}

template <class T> DEVICE Span<T> floor_divide(Span<T> a, T b) {
  return b > 0 ? between(hook::floor_divide(a.least, b), hook::floor_divide(a.most, b)) : anything<T>();
}

template <class T> DEVICE Span<T> masked(T mask) { return mask >= 0 ? between(T(0), mask) : anything<T>(); }

DEVICE Span<i64> widened(Span<int> x) { return {x.least, x.most}; }

template <class T, class Size> DEVICE bool is_inside(Span<T> x, Size size) { return (x.least >= 0) & (x.most < size); }

}  // namespace hook::span
