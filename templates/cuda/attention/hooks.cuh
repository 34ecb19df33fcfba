// Where a user's score_mod and mask_mod meet the kernels. Both are generated, ahead of this file, as
// (p, score, b, h, q_idx, kv_idx) -> score. The mask leaves the score as it is, or makes it -inf.
//
// Kernels call them on padding too, and apply the built-in mask afterwards to drop what comes of it.
#pragma once
#include "ptx/math.cuh"

// Whether scores must take their true size on the way, for a hook or to serve as weights.
constexpr bool TRUE_SCORES = SCORE_MOD || !SOFTMAX;

// One query of one head.
struct HookedRow {
  int request, head, position;

  // Gives a base-2 logit, or the weight if there is no softmax. The product must not fuse with the subtraction of the
  // row's base: of a score such as -1e20, that would leave a rounding error large enough to overflow the weight.
  template <class P> DEVICE float modified(const P& p, float score, int key) const {
    if constexpr (SCORE_MOD) score = score_mod(p, score, request, head, position, key);
    return SOFTMAX ? __fmul_rn(score, LOG2_E) : score;
  }

  template <class P> DEVICE float masked(const P& p, float score, int key) const {
    if constexpr (MASK_MOD) score = mask_mod(p, score, request, head, position, key);
    return score;
  }
};

DEVICE float hidden_as_zero(float score) { return score == minus_infinity() ? 0 : score; }

// The mask hook hides none of the request's keys before this one.
template <class P> DEVICE int mask_start(const P& p, int request) {
  if constexpr (MASK_MOD && !BLOCK_MASK) return p.mask_starts ? p.mask_starts[request] : 0;
  else return 0;
}
