// Where a user's score_mod and mask_mod meet the kernels. Their functions are generated ahead of this file, as
// jitattn/hooks/codegen/cuda.py describes. The mask leaves a score as it is, or makes it -inf.
//
// Kernels call them on padding too, and apply the built-in mask afterwards to drop what comes of it.
#pragma once
#include "ptx/math.cuh"

// Whether scores are scaled before the softmax, because a hook sees them or they serve as P.
constexpr bool SCALES_EARLY = SCORE_MOD || !SOFTMAX;

// The score hook gives a base-2 logit, or an element of P if there is no softmax.
enum class Hook { score, mask };

// One query of one head.
struct HookedRow {
  int request, head, position;

  // Whether the hook reads only inside its tensors for this run of keys, and so need not check each read.
  template <Hook HOOK, class AnyParams>
  DEVICE bool stays_inside(const AnyParams& p, int first_key, int last_key) const {
    if constexpr (HOOK == Hook::score && SCORE_MOD) {
      return score_mod_is_inside(p, request, head, position, first_key, last_key);
    } else if constexpr (HOOK == Hook::mask && MASK_MOD) {
      return mask_mod_is_inside(p, request, head, position, first_key, last_key);
    } else return false;
  }

  // The hook as a function of a score and of its key's offset from `first_key`. A constant offset goes into the
  // addresses of the hook's loads for free. A kernel with many keys a row compiles much sooner if it asks only once.
  template <Hook HOOK, bool INSIDE = false, class AnyParams> DEVICE auto from(const AnyParams& p, int first_key) const {
    return [inner = generated<HOOK, INSIDE>(p, first_key)](float score, int offset) __attribute__((always_inline)) {
      // This product must not fuse with the subtraction of the row max: of a score such as -1e20, that would leave a
      // rounding error large enough to overflow the exponential.
      return HOOK == Hook::score && SOFTMAX ? __fmul_rn(inner(score, offset), LOG2_E) : inner(score, offset);
    };
  }

  template <Hook HOOK, bool INSIDE = false, class AnyParams>
  DEVICE float apply(const AnyParams& p, float score, int first_key, int offset) const {
    return from<HOOK, INSIDE>(p, first_key)(score, offset);
  }

 private:
  template <Hook HOOK, bool INSIDE, class AnyParams> DEVICE auto generated(const AnyParams& p, int first_key) const {
    if constexpr (HOOK == Hook::score && SCORE_MOD) {
      if constexpr (INSIDE) return score_mod_inside(p, request, head, position, first_key);
      else return score_mod(p, request, head, position, first_key);
    } else if constexpr (HOOK == Hook::mask && MASK_MOD) {
      if constexpr (INSIDE) return mask_mod_inside(p, request, head, position, first_key);
      else return mask_mod(p, request, head, position, first_key);
    } else return [](float score, int) { return score; };
  }
};

DEVICE float masked_as_zero(float score) { return score == minus_infinity() ? 0 : score; }

// The mask hook hides none of the request's keys before this one.
template <class AnyParams> DEVICE int mask_start(const AnyParams& p, int request) {
  if constexpr (MASK_MOD && !BLOCK_MASK) return p.mask_starts ? p.mask_starts[request] : 0;
  else return 0;
}
