// Masks, ALiBi and hooks for scores that lie in an accumulator, with a query to a row.
#pragma once
#include "common/hooks.cuh"
#include "ptx/fragments.cuh"
#include "ptx/math.cuh"

// How many of this thread's columns in a block lie before `key`, which counts from the block's start.
DEVICE u32 columns_before(int key) {
  const int ahead = max(key - first_column(), 0);
  return ahead / 8 * 2 + min(ahead % 8, 2);
}

// `visible` holds the keys that each of this thread's two rows sees. One bit a score makes both ends cost the same as
// one: ptxas moves the bits into predicates seven at a time, and a score then takes a single select.
template <int KEYS> DEVICE void apply_mask(float* scores, const Range (&visible)[2], int first_key) {
  static_assert(KEYS <= 128, "a thread's columns must fit the bits of one register");
  u32 kept[2];
  UNROLL for (int half = 0; half < 2; half++) {
    kept[half] = low_bits(columns_before(visible[half].end - first_key));
    if constexpr (MASK == Mask::local) kept[half] &= ~low_bits(columns_before(visible[half].begin - first_key));
  }
  UNROLL for (int half = 0; half < 2; half++) {
    UNROLL for (int column = 0; column < KEYS / 4; column++) {
      float& score = scores[column / 2 * 4 + half * 2 + column % 2];
      score = kept[half] & 1u << column ? score : minus_infinity();
    }
  }
}

// Bit k of `kept` says whether the block's key k counts, for all rows alike.
DEVICE void apply_key_bits(float (&scores)[32], u64 kept) {
  kept >>= first_column();
  UNROLL for (int i = 0; i < 32; i++) scores[i] = kept >> fragment_column(i) & 1 ? scores[i] : minus_infinity();
}

// Multiplies by `sign` first. `position` is that of this thread's row `half`, counted from the block's start.
template <int KEYS> DEVICE void apply_alibi(float* scores, int half, float sign, float slope, int position) {
  const float ahead = position - first_column();
  UNROLL for (int i = 0; i < KEYS / 2; i++) {
    if (half_of(i) == half) scores[i] = fmaf(-slope, fabsf(ahead - fragment_column(i)), sign * scores[i]);
  }
}

template <int KEYS, class F> DEVICE void apply_by_row(float* scores, float factor, const F& upper, const F& lower) {
  UNROLL for (int i = 0; i < KEYS / 2; i++) {
    const float score = scores[i] * factor;
    scores[i] = half_of(i) ? lower(score, fragment_column(i)) : upper(score, fragment_column(i));
  }
}

// Multiplies by `factor` first.
template <Hook HOOK, int KEYS>
DEVICE void apply_hook(const Params& p, float* scores, float factor, const HookedRow (&rows)[2], int first_key) {
  const int first = first_key + first_column(), last = first + fragment_column(KEYS / 2 - 1);
  if (rows[0].stays_inside<HOOK>(p, first, last) & rows[1].stays_inside<HOOK>(p, first, last)) {
    apply_by_row<KEYS>(scores, factor, rows[0].from<HOOK, true>(p, first), rows[1].from<HOOK, true>(p, first));
  } else {
    apply_by_row<KEYS>(scores, factor, rows[0].from<HOOK>(p, first), rows[1].from<HOOK>(p, first));
  }
  __syncwarp();  // lanes may have taken different branches, and wgmma's instructions want them together
}
