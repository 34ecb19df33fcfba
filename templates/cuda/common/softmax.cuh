// The running softmax over scores in a wgmma accumulator.
//
// A weight is 2^(logit - base), and any base gives the same output as long as no weight leaves the range of its type.
// So at most a row's first block pays for a maximum. Later blocks bet that its base will still do, which spares them
// the maximum and the rescaling of the output. The scores survive the bet, so losing it costs time, and no accuracy.
//
// A row's weights always add up to 1 or more. With less, their products with tiny values would underflow.
#pragma once
#include "common/hooks.cuh"
#include "common/logits.cuh"
#include "ptx/fragments.cuh"

// The softmax takes the largest score for the largest logit, and a masked score times 0 would be NaN.
DEVICE float positive(float scale) { return fmaxf(fabsf(scale), 0x1p-64f); }

template <Type WEIGHT> class RunningSoftmax {
 public:
  DEVICE explicit RunningSoftmax(float to_log2) : to_log2_(to_log2) {}

  template <int KEYS> DEVICE void start(u32* weights, float* scores) {
    if constexpr (SAMPLES_FIRST_BLOCK) {
      UNROLL for (int half = 0; half < 2; half++) raise_base(half, largest_logit<SAMPLED_KEYS>(scores, half));
      note_coarse_bases();
      float added[2];
      weigh<KEYS>(weights, scores, added, to_log2_);
      settle_bet<KEYS>(weights, scores, added, [](float2) {});
    } else {
      UNROLL for (int half = 0; half < 2; half++) raise_base(half, largest_logit<KEYS>(scores, half));
      weigh_at_new_bases<KEYS>(weights, scores, sum_);
    }
  }

  // `wait_for_output` must end the product that reads `weights` and writes `output`. The first EARLY weights of a
  // thread are worked out while it runs, at a register each.
  template <int KEYS, int EARLY, int OUTPUTS, class Wait>
  DEVICE void advance(u32* weights, float* scores, float (&output)[OUTPUTS], Wait wait_for_output) {
    float added[2];
    if constexpr (EARLY > 0) {
      weigh_in_order<KEYS, EARLY>(weights, scores, added, wait_for_output);
    } else {
      wait_for_output();
      weigh<KEYS>(weights, scores, added, to_log2_);
    }
    pin<KEYS / 4>(weights);
    settle_bet<KEYS>(weights, scores, added, [&](float2 shrink) {
      UNROLL for (int i = 0; i < OUTPUTS; i++) output[i] *= half_of(i) ? shrink.y : shrink.x;
    });
  }

  // With no registers to keep the scores in, every block pays for a maximum. The base still rises only when it must.
  // Gives what the output so far is to be multiplied by. It needs no `start`.
  template <int KEYS> DEVICE float2 advance_in_place(u32* weights, float* scores) {
    float shrink[2], added[2];
    UNROLL for (int half = 0; half < 2; half++) {
      const float largest = largest_logit<KEYS>(scores, half);
      shrink[half] = raise_base(half, largest - base_[half] > SLACK ? largest : base_[half]);
    }
    weigh_at_new_bases<KEYS>(weights, scores, added);
    UNROLL for (int half = 0; half < 2; half++) sum_[half] = fmaf(sum_[half], shrink[half], added[half]);
    return {shrink[0], shrink[1]};
  }

  DEVICE float base(int half) const { return base_[half]; }
  DEVICE float sum(int half) const { return lanes_sum<1, 4>(sum_[half]); }

 private:
  static constexpr bool WIDE = WEIGHT == Type::bf16;  // its range is float32's
  // In float16, this bounds a thread's weights in one block, so that each fits. In bfloat16 it bounds those in all
  // blocks so far, so that the output cannot overflow for values up to 2^104.
  static constexpr float LARGEST_SUM = WIDE ? 0x1p22f : 65504;
  // With room for a bad guess, even the first block bets, on its first keys. A window or a hook would often hide those.
  static constexpr int SAMPLED_KEYS = 8;
  static constexpr bool SAMPLES_FIRST_BLOCK = WIDE && MASK != Mask::local && !TRUE_SCORES && !MASK_MOD;
  static constexpr float SLACK = 8;  // a weight of 2^8 fits every type
  // A base is a rounded logit, but the fused multiply-add subtracts it from exact ones. From this size on, that
  // rounding error could take a weight out of range.
  static constexpr float COARSE_BASE = 0x1p22f;

  // Adds a block whose weights were made with the old bases, and mends them if those no longer do.
  template <int KEYS, class Rescale>
  DEVICE void settle_bet(u32* weights, float* scores, float (&added)[2], Rescale rescale_output) {
    float totals[2] = {sum_[0] + added[0], sum_[1] + added[1]}, shrink[2];
    const float most = WIDE ? fmaxf(totals[0], totals[1]) : fmaxf(added[0], added[1]);
    if (__builtin_expect(any_lane(most > LARGEST_SUM || coarse_), 0)) {
      if (WIDE && !any_lane(most > 0x1p120f || coarse_)) {
        scale_down<KEYS>(weights, totals, shrink);
      } else {
        UNROLL for (int half = 0; half < 2; half++) shrink[half] = raise_base(half, largest_logit<KEYS>(scores, half));
        weigh_at_new_bases<KEYS>(weights, scores, added);
        UNROLL for (int half = 0; half < 2; half++) totals[half] = fmaf(sum_[half], shrink[half], added[half]);
      }
      rescale_output({shrink[0], shrink[1]});
    }
    UNROLL for (int half = 0; half < 2; half++) sum_[half] = totals[half];
  }

  // Weights that are large but finite are still right, and a power of two scales them exactly. That takes a tenth of
  // the instructions of a second pass.
  template <int KEYS> DEVICE void scale_down(u32* weights, float (&totals)[2], float (&shrink)[2]) {
    u32 packed[2];
    UNROLL for (int half = 0; half < 2; half++) {
      const int power = exponent_of(fmaxf(lanes_max<1, 4>(totals[half]), 1));
      shrink[half] = power_of_two(-power);
      packed[half] = pack<Type::bf16>(shrink[half], shrink[half]);
      base_[half] += power;
      totals[half] *= shrink[half];
    }
    UNROLL for (int n = 0; n < KEYS / 4; n++) weights[n] = multiply_bf16(weights[n], packed[n % 2]);
  }

  // Beside a coarse base, the logits are rounded as it was, and every block takes this way.
  template <int KEYS> DEVICE void weigh_at_new_bases(u32* weights, float* scores, float* sums) {
    note_coarse_bases();
    const bool rounds = any_lane(coarse_);
    if (__builtin_expect(rounds, 0)) {
      UNROLL for (int i = 0; i < KEYS / 2; i++) scores[i] = __fmul_rn(scores[i], to_log2_);
    }
    weigh<KEYS>(weights, scores, sums, rounds ? 1 : to_log2_);
  }

  DEVICE void note_coarse_bases() {
    const auto is_coarse = [](float base) { return fabsf(base) > COARSE_BASE && base != NO_KEY_YET; };
    coarse_ = is_coarse(base_[0]) | is_coarse(base_[1]);
  }

  // Gives what the weights so far shrink by.
  DEVICE float raise_base(int half, float logit) {
    const float old = base_[half];
    base_[half] = fmaxf(old, logit);
    return exp2_approx(old - base_[half]);
  }

  // Pair n is the scores 2n and 2n + 1, which lie in the row n % 2.
  DEVICE float2 exponents(const float* scores, int n, float to_log2) const {
    return {fmaf(scores[2 * n], to_log2, -base_[n % 2]), fmaf(scores[2 * n + 1], to_log2, -base_[n % 2])};
  }
  DEVICE static float2 powers(float2 pair) { return {exp2_approx(pair.x), exp2_approx(pair.y)}; }
  DEVICE static void add(float* sums, int n, float2 pair) {
    sums[n % 2] = (n < 2 ? pair.x : sums[n % 2] + pair.x) + pair.y;
  }

  template <int KEYS> DEVICE void weigh(u32* weights, const float* scores, float* sums, float to_log2) const {
    UNROLL for (int n = 0; n < KEYS / 4; n++) {
      const float2 pair = powers(exponents(scores, n, to_log2));
      weights[n] = pack<WEIGHT>(pair.x, pair.y);
      add(sums, n, pair);
    }
  }

  // The same, as a pipeline that ptxas may not reorder. It would hoist the wait above all the exponentials, and read
  // each of them too soon after its issue. Here they are read LAG steps later.
  template <int KEYS, int EARLY, class Wait>
  DEVICE void weigh_in_order(u32* weights, const float* scores, float* sums, Wait wait_to_write) const {
    constexpr int PAIRS = KEYS / 4, LAG = 3;
    float2 pairs[PAIRS] = {exponents(scores, 0, to_log2_)};
    const auto write = [&](int n) { weights[n] = pack<WEIGHT>(pairs[n].x, pairs[n].y); };
    // Writing starts late, and goes twice as fast until it has caught up.
    const auto written_before = [](int step) { return clamp(2 * step - EARLY, 0, larger(step - LAG, 0)); };

    UNROLL for (int step = 0; step < PAIRS; step++) {
      if (2 * step == EARLY) wait_to_write();
      if (step + 1 < PAIRS) pairs[step + 1] = exponents(scores, step + 1, to_log2_);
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

  template <int KEYS> DEVICE float largest_logit(const float* scores, int half) const {
    float even = scores[2 * half], odd = scores[2 * half + 1];
    UNROLL for (int i = 4 + 2 * half; i < KEYS / 2; i += 4) {
      even = fmaxf(even, scores[i]);
      odd = fmaxf(odd, scores[i + 1]);
    }
    return __fmul_rn(lanes_max<1, 4>(fmaxf(even, odd)), to_log2_);
  }

  const float to_log2_;
  float base_[2] = {NO_KEY_YET, NO_KEY_YET};
  float sum_[2] = {};    // of this thread's columns alone
  bool coarse_ = false;  // whether either base is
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
