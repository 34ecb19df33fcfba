// Merges results over disjoint keys, each an output with its base-2 LSE, for the user's `merge_state` and its kin.
//
// A row is one head of one token, and has ROW_LANES lanes. Its states are `count` in `v` and `s`, and one more in
// `v_other` and `s_other` if those are given. The strides are in bytes, and a batch stride is that between states.
#pragma once
#include "common/eight.cuh"
#include "ptx/warp.cuh"

class States {
 public:
  DEVICE States(const Params& p, u32 row) : p_(p), token_(row / p.heads), head_(row % p.heads) {}

  DEVICE bool is_wanted() const { return !p_.mask || p_.mask[token_ * p_.mask_stride]; }

  // Stores the output, and gives the LSE.
  DEVICE float merge() const {
    const int count = p_.count + (p_.s_other != nullptr);
    float largest = minus_infinity(), total = 0;
    for (int state = 0; state < count; state++) largest = fmaxf(largest, lse(state));
    if (largest == minus_infinity()) largest = 0;
    for (int state = 0; state < count; state++) total += exp2_approx(lse(state) - largest);

    ROLLED for (int chunk = threadIdx.x % ROW_LANES; chunk < p_.vectors; chunk += ROW_LANES) {
      float sums[8] = {};
      for (int state = 0; state < count; state++) {
        const Eight<TYPE> part = Eight<TYPE>::at(output(state), chunk);
        const float logit = lse(state), weight = exp2_approx(logit - largest);
        // An empty state adds nothing, whatever its output holds.
        UNROLL for (int i = 0; i < 8; i++) sums[i] =
            logit == minus_infinity() ? sums[i] : fmaf(part[i], weight, sums[i]);
      }
      UNROLL for (float& sum : sums) sum *= total == 0 ? 0 : reciprocal_approx(total);
      Eight<TYPE>::at(in(p_.v_out, p_.v_out_token_stride, p_.v_out_head_stride), chunk) = Eight<TYPE>::of(sums);
    }
    return largest + log2_approx(total);
  }

  DEVICE void store_lse(float lse) const {
    *reinterpret_cast<float*>(in(p_.s_out, p_.s_out_token_stride, p_.s_out_head_stride)) = lse;
  }

 private:
  template <class T> DEVICE T* in(T* tensor, i64 token_stride, i64 head_stride) const {
    return tensor + token_ * token_stride + head_ * head_stride;
  }

  DEVICE float lse(int state) const {
    return *reinterpret_cast<const float*>(
        state < p_.count ? in(p_.s, p_.s_token_stride, p_.s_head_stride) + state * p_.s_batch_stride
                         : in(p_.s_other, p_.s_other_token_stride, p_.s_other_head_stride));
  }

  DEVICE const char* output(int state) const {
    return state < p_.count ? in(p_.v, p_.v_token_stride, p_.v_head_stride) + state * p_.v_batch_stride
                            : in(p_.v_other, p_.v_other_token_stride, p_.v_other_head_stride);
  }

  const Params& p_;
  const u32 token_, head_;
};

extern "C" __global__ __launch_bounds__(THREADS) void states(const __grid_constant__ Params p) {
  const u32 row = blockIdx.x * (THREADS / ROW_LANES) + threadIdx.x / ROW_LANES;
  const States states(p, row);
  const bool is_wanted = row < p.rows && states.is_wanted();
  const float lse = is_wanted ? states.merge() : 0;
  __syncwarp();  // in place, other lanes may still be reading this LSE
  if (is_wanted && threadIdx.x % ROW_LANES == 0) states.store_lse(lse);
}
