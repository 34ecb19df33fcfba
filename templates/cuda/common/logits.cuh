// What happens to a dot product before the softmax, and to a row's sum after it.
#pragma once
#include "ptx/math.cuh"

// The row max of a row that has seen no key. It is finite, so that no subtraction gives NaN.
constexpr float INITIAL_MAX = -0x1.fffffep127f;

// How far a logit may exceed a row max that follows it lazily. A probability of 2^8 fits every type.
constexpr float RESCALE_THRESHOLD = 8;

// Scores stay as the dot product or the cap's tanh leaves them. The factor that makes them base-2 logits goes into the
// multiply-add that subtracts the row max.
struct ScoreScale {
  float to_cap, to_log2;

  DEVICE static ScoreScale of(const Params& p, float scale) {
    return {scale * p.inverse_softcap, (SOFTCAP ? p.softcap : scale) * LOG2_E};
  }

  // Before the mask, or -inf would become -cap.
  DEVICE float capped(float product) const { return SOFTCAP ? tanh_approx(product * to_cap) : product; }
  // Never fused with the subtraction of the row max, which would leave a huge logit's rounding error in the exponent.
  DEVICE float logit(float product) const { return __fmul_rn(capped(product), to_log2); }
};

// What each key of distance takes off a base-2 logit.
DEVICE float alibi_slope(const Params& p, int request, int head) {
  return p.alibi_slopes[request * p.alibi_batch_stride + head * p.alibi_head_stride] * LOG2_E;
}

// The scales of fp8 tensors, for one request and KV head. Only kernels over an fp8 cache have their parameters.
DEVICE float descale(const float* scales, i64 batch_stride, i64 head_stride, int request, int kv_head) {
  return scales ? scales[request * batch_stride + kv_head * head_stride] : 1;
}
template <class AnyParams> DEVICE float qk_descale(const AnyParams& p, int request, int kv_head) {
  if constexpr (KV_TYPE != Type::e4m3) return 1;
  else
    return descale(p.q_descale, p.q_descale_batch_stride, p.q_descale_head_stride, request, kv_head) *
           descale(p.k_descale, p.k_descale_batch_stride, p.k_descale_head_stride, request, kv_head);
}
template <class AnyParams> DEVICE float value_descale(const AnyParams& p, int request, int kv_head) {
  if constexpr (KV_TYPE != Type::e4m3) return 1;
  else return descale(p.v_descale, p.v_descale_batch_stride, p.v_descale_head_stride, request, kv_head);
}

// The head's sink as a base-2 logit.
DEVICE float sink_of(const Params& p, int head) {
  return p.sinks ? __fmul_rn(load_as_float(p.sinks, head, Type(p.sink_type)), LOG2_E) : minus_infinity();
}

// Normalises a row whose probabilities, each 2^(logit - row_max), add up to `row_sum`.
struct FinalScale {
  float factor;  // turns P V into the output; 0 for a row with no key
  float lse;

  DEVICE static FinalScale of(float row_max, float row_sum, float sink) {
    if constexpr (!SOFTMAX) return {1, 0};
    if constexpr (INDICES) sink = fminf(sink, -INITIAL_MAX);  // one of +inf takes the whole row
    const float new_max = fmaxf(row_max, sink), rescale = exp2_approx(row_max - new_max);
    const float total = fmaf(row_sum, rescale, exp2_approx(sink - new_max));
    const float lse = INDICES ? row_max + log2_approx(row_sum) : new_max + log2_approx(total);  // sparse omits the sink
    return {total == 0 ? 0 : rescale * reciprocal_approx(total), lse * LN_2};
  }
};

DEVICE void store_lse(const Params& p, int request, int head, int row, float lse) {
  p.lse[request * p.lse_batch_stride + head * p.lse_head_stride + row] = lse;
}
