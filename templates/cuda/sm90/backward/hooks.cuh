// A score_mod whose derivative is 1, such as a bias, and a mask_mod, for scores with a key to a row.
//
// A bias such as -1e9 on all of a row's keys swallows the row sum in the LSE, whose rounding error could then overflow
// P. So with hooks, P is 2^min(logit - LSE, ceiling). Such a row's LSE is lowered until all its keys meet the
// ceiling, which shares the row evenly among them, as the forward pass did.
#pragma once
#include "common/hooks.cuh"
#include "sm90/backward/scratch.cuh"

// Of scores whose hooks load by query. With all of a block's loads in flight together, registers would spill.
constexpr int HOOKED_AT_ONCE = 8;

// Takes a scaled score, and gives the base-2 logarithm of its P.
DEVICE float hooked_exponent(const Params& p, const HookedRow& row, float score, int first_key, int offset, float lse,
                             float ceiling) {
  const float logit = row.apply<Hook::mask>(p, row.apply<Hook::score>(p, score, first_key, offset), first_key, offset);
  return fminf(logit - lse, ceiling);  // which also drops the NaN that a hook makes of padding
}

// Gives a row's ceiling, and may lower its `lse`, which is in base 2.
DEVICE float find_ceiling(const Params& p, const LocatedBlock& block, int token, int head, float& lse) {
  constexpr float HUGE_LSE = 0x1p22f * LOG2_E;
  if (!(fabsf(lse) > HUGE_LSE)) return 0;
  lse -= fabsf(lse) * 0x1p-21f + 16 * LOG2_E;
  const HookedRow row{block.request_index, head, block.request.position(token)};
  const Range keys = block.request.visible_keys(p, token);
  float count = 0;
  ROLLED for (int key = max(keys.begin, 0); key < keys.end; key++) {
    count += exp2_approx(hooked_exponent(p, row, 0, key, 0, lse, 0));
  }
  return -log2_approx(fmaxf(count, 1));
}
