// Where a user's score_mod and mask_mod meet the kernels. Their functions are generated ahead of this file, as
// jitattn/backends/cuda/hooks.py describes. The mask leaves a score as it is, or makes it -inf.
//
// Kernels call them on padding too, and apply the built-in mask afterwards to drop what comes of it.
#pragma once
#include "ptx/math.cuh"

// Whether scores must take their true size on the way, for a hook or to serve as weights.
constexpr bool TRUE_SCORES = SCORE_MOD || !SOFTMAX;

// The score hook gives a base-2 logit, or the weight if there is no softmax.
enum class Hook { score, mask };

// One query of one head.
struct HookedRow {
  int request, head, position;

  // Whether the hook reads only inside its tensors for this run of keys, and so need not check each read.
  template <Hook HOOK, class P> DEVICE bool stays_inside(const P& p, int first_key, int last_key) const {
    if constexpr (HOOK == Hook::score && SCORE_MOD) {
      return score_mod_is_inside(p, request, head, position, first_key, last_key);
    } else if constexpr (HOOK == Hook::mask && MASK_MOD) {
      return mask_mod_is_inside(p, request, head, position, first_key, last_key);
    } else return false;
  }

  // The hook as a function of a score and of its key's offset from `first_key`. A constant offset goes into the
  // addresses of the hook's loads for free. A kernel with many keys a row compiles much sooner if it asks only once.
  template <Hook HOOK, bool INSIDE = false, class P> DEVICE auto from(const P& p, int first_key) const {
    return [inner = generated<HOOK, INSIDE>(p, first_key)](float score, int offset) __attribute__((always_inline)) {
      // This product must not fuse with the subtraction of the row's base: of a score such as -1e20, that would leave a
      // rounding error large enough to overflow the weight.
      return HOOK == Hook::score && SOFTMAX ? __fmul_rn(inner(score, offset), LOG2_E) : inner(score, offset);
    };
  }

  template <Hook HOOK, bool INSIDE = false, class P>
  DEVICE float apply(const P& p, float score, int first_key, int offset) const {
    return from<HOOK, INSIDE>(p, first_key)(score, offset);
  }

 private:
  template <Hook HOOK, bool INSIDE, class P> DEVICE auto generated(const P& p, int first_key) const {
    if constexpr (HOOK == Hook::score && SCORE_MOD) {
      if constexpr (INSIDE) return score_mod_inside(p, request, head, position, first_key);
      else return score_mod(p, request, head, position, first_key);
    } else if constexpr (HOOK == Hook::mask && MASK_MOD) {
      if constexpr (INSIDE) return mask_mod_inside(p, request, head, position, first_key);
      else return mask_mod(p, request, head, position, first_key);
    } else return [](float score, int) { return score; };
  }
};

DEVICE float hidden_as_zero(float score) { return score == minus_infinity() ? 0 : score; }

// The mask hook hides none of the request's keys before this one.
template <class P> DEVICE int mask_start(const P& p, int request) {
  if constexpr (MASK_MOD && !BLOCK_MASK) return p.mask_starts ? p.mask_starts[request] : 0;
  else return 0;
}
