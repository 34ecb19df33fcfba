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
      weigh<KEYS>(weights, scores, sum_);
      if (__builtin_expect(!any_lane(fmaxf(sum_[0], sum_[1]) > LARGEST_SUM), 1)) return;
    }
    UNROLL for (int half = 0; half < 2; half++) base_[half] = fmaxf(fitting_base<KEYS>(scores, half), NO_KEY_YET);
    weigh<KEYS>(weights, scores, sum_);
  }

  // `wait_for_output` must end the product that reads `weights` and writes `output`. The first EARLY weights of a
  // thread are worked out while it runs, at a register each.
  template <int KEYS, int EARLY, int OUTPUTS, class Wait>
  DEVICE void advance(u32* weights, const float* scores, float (&output)[OUTPUTS], Wait wait_for_output) {
    float added[2];
    if constexpr (EARLY > 0) {
      weigh_in_order<KEYS, EARLY>(weights, scores, added, wait_for_output);
    } else {
      wait_for_output();
      weigh<KEYS>(weights, scores, added);
    }
    pin<KEYS / 4>(weights);
    if (__builtin_expect(any_lane(fmaxf(added[0], added[1]) > LARGEST_SUM), 0)) {
      raise_base<KEYS>(scores, output);
      weigh<KEYS>(weights, scores, added);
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
    weigh<KEYS>(weights, scores, added);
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

  // Pair n is the scores 2n and 2n + 1, which lie in the row n % 2.
  DEVICE float2 exponents(const float* scores, int n) const {
    return {fmaf(scores[2 * n], to_log2_, -base_[n % 2]), fmaf(scores[2 * n + 1], to_log2_, -base_[n % 2])};
  }
  DEVICE static float2 powers(float2 pair) { return {exp2_approx(pair.x), exp2_approx(pair.y)}; }
  DEVICE static void add(float* sums, int n, float2 pair) {
    sums[n % 2] = (n < 2 ? pair.x : sums[n % 2] + pair.x) + pair.y;
  }

  template <int KEYS> DEVICE void weigh(u32* weights, const float* scores, float* sums) const {
    UNROLL for (int n = 0; n < KEYS / 4; n++) {
      const float2 pair = powers(exponents(scores, n));
      weights[n] = pack<WEIGHT>(pair.x, pair.y);
      add(sums, n, pair);
    }
  }

  // The same, as a pipeline that ptxas may not reorder. It would hoist the wait above all the exponentials, and read
  // each of them too soon after its issue. Here they are read LAG steps later.
  template <int KEYS, int EARLY, class Wait>
  DEVICE void weigh_in_order(u32* weights, const float* scores, float* sums, Wait wait_to_write) const {
    constexpr int PAIRS = KEYS / 4, LAG = 3;
    float2 pairs[PAIRS] = {exponents(scores, 0)};
    const auto write = [&](int n) { weights[n] = pack<WEIGHT>(pairs[n].x, pairs[n].y); };
    // Writing starts late, and goes twice as fast until it has caught up.
    const auto written_before = [](int step) { return clamp(2 * step - EARLY, 0, larger(step - LAG, 0)); };

    UNROLL for (int step = 0; step < PAIRS; step++) {
      if (2 * step == EARLY) wait_to_write();
      if (step + 1 < PAIRS) pairs[step + 1] = exponents(scores, step + 1);
      pairs[step] = powers(pairs[step]);
      if (step >= LAG) add(sums, step - LAG, pairs[step - LAG]);
      const int first = written_before(step), end = written_before(step + 1);
      if (first < end) write(first);
      if (first + 1 < end) write(first + 1);
      keep_order();
    }
    if (2 * PAIRS == EARLY) wait_to_write();
    UNROLL for (int n = PAIRS - LAG; n < PAIRS; n++) add(sums, n, pairs[n]);
    UNROLL for (int n = written_before(PAIRS); n < PAIRS; n++) write(n);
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
