// Under sparse attention a request is one token, and its keys are the entries of one list of indices, or of two.
// Only kernels with INDICES have these parameters.
#pragma once
#include "ptx/memory.cuh"

DEVICE int list_length(const int* lengths, i64 by_tokens_per_length, int token, int capacity) {
  const int* const length = lengths + Divisor{u64(by_tokens_per_length)}.quotient(token);
  return clamp(load_if(lengths, length, capacity), 0, capacity);
}

template <class AnyParams> DEVICE int first_list_length(const AnyParams& p, int token) {
  return list_length(p.topk_length, p.by_tokens_per_length, token, p.topk);
}

// The second list starts a block, so that each block has one cache.
DEVICE int extra_start(int first_length) { return round_up(first_length, BLOCK_KEYS); }

template <class AnyParams> DEVICE bool wants_max_logits(const AnyParams& p) {
  if constexpr (INDICES) return p.max_logits;
  return false;
}

// A call that asks for it is never split.
template <class AnyParams, class Row> DEVICE void store_max_logit(const AnyParams& p, const Row& row, float log2) {
  if constexpr (INDICES) {
    if (p.max_logits) p.max_logits[row.request * p.lse_batch_stride + row.head] = log2 * LN_2;
  }
}

template <class AnyParams> DEVICE int listed_keys(const AnyParams& p, int token) {
  if constexpr (INDICES) {
    const int extra = list_length(p.extra_topk_length, p.extra_by_tokens_per_length, token, p.extra_topk);
    return extra_start(first_list_length(p, token)) + extra;
  }
  return 0;
}
