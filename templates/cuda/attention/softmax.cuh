// The running softmax over scores in a wgmma accumulator.
//
// A weight is 2^(logit - base), and any base gives the same output as long as no weight leaves the range of its type.
// So at most a row's first block pays for a maximum. Later blocks bet that its base will still do, which spares them
// the maximum and the rescaling of the output. The scores survive the bet, so losing it costs a second pass, and no
// accuracy.
#pragma once
#include "attention/hooks.cuh"
#include "attention/logits.cuh"
#include "ptx/wgmma.cuh"

// The softmax takes the largest score for the largest logit, and a masked score times 0 would be NaN.
DEVICE float positive(float scale) { return fmaxf(fabsf(scale), 0x1p-64f); }

template <Type WEIGHT> class RunningSoftmax {
 public:
  DEVICE explicit RunningSoftmax(float to_log2) : to_log2_(to_log2) {}

  template <int KEYS> DEVICE void start(u32* weights, const float* scores) {
    if constexpr (SAMPLES_FIRST_BLOCK) {
      UNROLL for (int half = 0; half < 2; half++) base_[half] =
          fmaxf(fitting_base<SAMPLED_KEYS>(scores, half), NO_KEY_YET);
      weigh<KEYS, 0>(weights, scores, nullptr, sum_);
      if (__builtin_expect(!any_lane(fmaxf(sum_[0], sum_[1]) > LARGEST_SUM), 1)) return;
    }
    UNROLL for (int half = 0; half < 2; half++) base_[half] = fmaxf(fitting_base<KEYS>(scores, half), NO_KEY_YET);
    weigh<KEYS, 0>(weights, scores, nullptr, sum_);
  }

  // `wait_for_output` must end the product that reads `weights` and writes `output`. The first EARLY weights of a
  // thread are worked out while it runs, at a register each.
  template <int KEYS, int EARLY, int OUTPUTS, class Wait>
  DEVICE void advance(u32* weights, const float* scores, float (&output)[OUTPUTS], Wait wait_for_output) {
    float early[EARLY + 1], added[2];
    UNROLL for (int i = 0; i < EARLY; i++) early[i] = weight(scores, i);
    pin<EARLY>(early);
    wait_for_output();
    weigh<KEYS, EARLY>(weights, scores, early, added);
    pin<KEYS / 4>(weights);
    if (__builtin_expect(any_lane(fmaxf(added[0], added[1]) > LARGEST_SUM), 0)) {
      raise_base<KEYS>(scores, output);
      weigh<KEYS, 0>(weights, scores, nullptr, added);
    }
    UNROLL for (int half = 0; half < 2; half++) sum_[half] += added[half];
  }

  // With no registers to keep the scores in, every block pays for a maximum. The base still rises only when it must.
  // Gives what the output so far is to be multiplied by. It needs no `start`.
  template <int KEYS> DEVICE float2 advance_in_place(u32* weights, const float* scores) {
    float shrink[2], added[2];
    UNROLL for (int half = 0; half < 2; half++) {
      const float fitting = fitting_base<KEYS>(scores, half);
      const float raised = fitting - base_[half] > SLACK ? fitting : base_[half];
      shrink[half] = exp2_approx(base_[half] - raised);
      base_[half] = raised;
    }
    weigh<KEYS, 0>(weights, scores, nullptr, added);
    UNROLL for (int half = 0; half < 2; half++) sum_[half] = fmaf(sum_[half], shrink[half], added[half]);
    return {shrink[0], shrink[1]};
  }

  DEVICE float base(int half) const { return base_[half]; }
  DEVICE float sum(int half) const { return lanes_sum<1, 4>(sum_[half]); }

 private:
  // The base stands this far above the maximum that it was made from. A whole number, so that the largest weight is a
  // power of two and rounds exactly. float16 has no range to spare below 1, so all its room lies above.
  // A hook's scores may be so large that the addition rounds up to twice the headroom, so they get half.
  static constexpr float HEADROOM = WEIGHT != Type::bf16 ? 0 : SCORE_MOD ? 32 : 64;

  // A bound on one thread's weights in one block.
  // With bfloat16, it keeps what a later rescaling flushes to zero negligible.
  static constexpr float LARGEST_SUM = WEIGHT == Type::bf16 ? 0x1p30f : 65504;

  // With room for a bad guess, even the first block bets, on its first keys. A window or a hook would often hide those.
  static constexpr int SAMPLED_KEYS = 8;
  static constexpr bool SAMPLES_FIRST_BLOCK = WEIGHT == Type::bf16 && MASK != Mask::local && !TRUE_SCORES && !MASK_MOD;

  static constexpr float SLACK = 8;  // a weight of 2^8 above the headroom fits every type

  DEVICE float weight(const float* scores, int i) const {
    return exp2_approx(fmaf(scores[i], to_log2_, -base_[half_of(i)]));
  }

  template <int KEYS, int EARLY> DEVICE void weigh(u32* weights, const float* scores, const float* early, float* sums) {
    UNROLL for (int i = 0; i < KEYS / 2; i += 2) {
      const float even = i < EARLY ? early[i] : weight(scores, i),
                  odd = i < EARLY ? early[i + 1] : weight(scores, i + 1);
      weights[i / 2] = pack<WEIGHT>(even, odd);
      sums[half_of(i)] = (i < 4 ? even : sums[half_of(i)] + even) + odd;
    }
  }

  template <int KEYS> DEVICE float fitting_base(const float* scores, int half) const {
    float even = scores[2 * half], odd = scores[2 * half + 1];
    UNROLL for (int i = 4 + 2 * half; i < KEYS / 2; i += 4) {
      even = fmaxf(even, scores[i]);
      odd = fmaxf(odd, scores[i + 1]);
    }
    return fmaf(lanes_max<1, 4>(fmaxf(even, odd)), to_log2_, HEADROOM);
  }

  template <int KEYS, int OUTPUTS> DEVICE void raise_base(const float* scores, float (&output)[OUTPUTS]) {
    float shrink[2];
    UNROLL for (int half = 0; half < 2; half++) {
      const float raised = fmaxf(base_[half], fitting_base<KEYS>(scores, half));
      shrink[half] = exp2_approx(base_[half] - raised);
      base_[half] = raised;
      sum_[half] *= shrink[half];
    }
    UNROLL for (int i = 0; i < OUTPUTS; i++) output[i] *= shrink[half_of(i)];
  }

  const float to_log2_;
  float base_[2] = {NO_KEY_YET, NO_KEY_YET};
  float sum_[2] = {};  // of this thread's columns alone, until `finish`
};

// Without a softmax, the scores are the weights.
template <Type WEIGHT> class PlainWeights {
 public:
  DEVICE explicit PlainWeights(float) {}

  template <int KEYS> DEVICE void start(u32* weights, const float* scores) {
    UNROLL for (int i = 0; i < KEYS / 2; i += 2) {
      weights[i / 2] = pack<WEIGHT>(hidden_as_zero(scores[i]), hidden_as_zero(scores[i + 1]));
    }
  }

  template <int KEYS, int EARLY, int OUTPUTS, class Wait>
  DEVICE void advance(u32* weights, const float* scores, float (&)[OUTPUTS], Wait wait_for_output) {
    wait_for_output();
    start<KEYS>(weights, scores);
  }

  DEVICE float base(int) const { return 0; }
  DEVICE float sum(int) const { return 1; }
};

template <Type WEIGHT, bool NORMALISES = SOFTMAX> struct Weighing : RunningSoftmax<WEIGHT> {
  using RunningSoftmax<WEIGHT>::RunningSoftmax;
};
template <Type WEIGHT> struct Weighing<WEIGHT, false> : PlainWeights<WEIGHT> {
  using PlainWeights<WEIGHT>::PlainWeights;
};
