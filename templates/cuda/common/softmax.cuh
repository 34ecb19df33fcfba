// The online softmax over scores in an accumulator. See docs/design/softmax.md.
//
// A probability is 2^(logit - row max), not yet divided by the row sum. The row max may be stale: any value gives the
// same output, as long as P stays in the range of its type. So at most a row's first block computes a maximum. Later
// blocks speculate that it will still do, which spares them the maximum and the rescaling of the output. The scores are
// kept meanwhile, so a failed speculation costs time, and no accuracy.
//
// A row's sum is always 1 or more. With less, the products of P with tiny values would underflow.
//
// A warp takes the slow paths together, but they leave the rows that did not ask for them as they were. So does a block
// that is masked whole. A row's bits thus depend only on its own scores, and on where the blocks start.
#pragma once
#include "common/hooks.cuh"
#include "common/logits.cuh"
#include "ptx/fragments.cuh"

// The softmax takes the largest score for the largest logit, and a masked score times 0 would be NaN.
DEVICE float positive(float scale) { return fmaxf(fabsf(scale), 0x1p-64f); }

// What turns the scores of a thread's two rows into the exponents of their probabilities.
struct Exponent {
  float factor, row_max[2];

  DEVICE float of(float score, int half) const { return fmaf(score, factor, -row_max[half]); }
};

template <Type P_TYPE> class OnlineSoftmax {
 public:
  DEVICE explicit OnlineSoftmax(float to_log2) : to_log2_(to_log2) {}

  // Before `update`, for the first block. For rows whose window starts later, it spares `update` a failed speculation,
  // and gives the same bits.
  template <int KEYS> DEVICE void start_rows(const float* scores) {
    if (MASK == Mask::local && !any_lane(fminf(row_max_[0], row_max_[1]) == INITIAL_MAX)) return;
    UNROLL for (int half = 0; half < 2; half++) {
      const float largest = block_max<SAMPLES_FIRST_BLOCK ? SAMPLED_KEYS : KEYS>(scores, half);
      if (row_max_[half] == INITIAL_MAX) raise_max(half, largest);
    }
    note_huge_max();
  }

  // So does this in float16, while `wary_blocks` is above 0. That count is the warp's, and lasts from tile to tile.
  template <int KEYS> DEVICE void look_first(const float* scores, int& wary_blocks) {
    wary_blocks--;
    if (!any_lane(is_outgrown_by<KEYS>(scores, MAX_EXPONENT))) return;
    pending_rescale_ = follow<KEYS>(scores, MAX_EXPONENT), wary_blocks = WARY_BLOCKS;
    note_huge_max();
  }

  // `wait_pv` must end the product that reads `probs` and writes `output`. The first OVERLAPPED exponentials of a
  // thread are computed while it runs, at a register each.
  template <int KEYS, int OVERLAPPED, int OUTPUTS, class Wait>
  DEVICE void update(u32* probs, float* scores, float (&output)[OUTPUTS], int& wary_blocks, Wait wait_pv) {
    float added[2];
    if constexpr (OVERLAPPED > 0) {
      exponentiate_overlapped<KEYS, OVERLAPPED>(probs, scores, added, wait_pv);
    } else {
      wait_pv();
      exponentiate<KEYS>(probs, scores, added, exponent());
    }
    fence_operands<KEYS / 4>(probs);
    if constexpr (WIDE) accept_sums<KEYS>(probs, scores, added, output);
    else accept_exponents<KEYS>(probs, scores, added, output, wary_blocks);
  }

  // With no registers to keep the scores in, every block computes a maximum, and the row max follows it only beyond
  // RESCALE_THRESHOLD. Gives what the output so far is to be multiplied by. It needs no `start_rows`.
  template <int KEYS> DEVICE float2 update_in_place(u32* probs, float* scores) {
    float rescale[2] = {1, 1}, added[2], mine[2];
    UNROLL for (int half = 0; half < 2; half++) {
      mine[half] = __fmul_rn(thread_max<KEYS>(scores, half), to_log2_);
      largest_[half] = fmaxf(largest_[half], mine[half]);
    }
    // A shuffle waits behind the products' reads of shared memory, and a vote does not.
    if (__builtin_expect(any_lane(outgrows(mine[0], 0) | outgrows(mine[1], 1) | huge_), 0)) {
      UNROLL for (int half = 0; half < 2; half++) rescale[half] = follow_row(half, lanes_max<1, 4>(mine[half]));
      exponentiate_at_new_max<KEYS>(probs, scores, added);
    } else {
      exponentiate<KEYS>(probs, scores, added, exponent());
    }
    UNROLL for (int half = 0; half < 2; half++) row_sum_[half] = fmaf(row_sum_[half], rescale[half], added[half]);
    return {rescale[0], rescale[1]};
  }

  // The same in three steps, for a warp with several fragments. Those share one branch around `catch_up`, and the
  // exponentials come after it, where they can be interleaved with P V.
  template <int KEYS> DEVICE bool is_outgrown(const float* scores) const {
    // `huge_` would take a register. This is also true while a row has seen no key, which costs only time.
    const bool may_be_huge = fmaxf(fabsf(row_max_[0]), fabsf(row_max_[1])) > HUGE_MAX;
    return is_outgrown_by<KEYS>(scores, RESCALE_THRESHOLD) | may_be_huge;
  }

  DEVICE Exponent exponent() const { return {to_log2_, {row_max_[0], row_max_[1]}}; }

  template <int KEYS, int OUTPUTS> DEVICE Exponent catch_up(float* scores, float (&output)[OUTPUTS]) {
    scale_rows(output, follow<KEYS>(scores, RESCALE_THRESHOLD));
    return exponent_at_new_max<KEYS>(scores);
  }

  template <int KEYS> DEVICE void accumulate(u32* probs, const float* scores, const Exponent& exponent) {
    float added[2];
    exponentiate<KEYS>(probs, scores, added, exponent);
    UNROLL for (int half = 0; half < 2; half++) row_sum_[half] += added[half];
  }

  DEVICE float row_max(int half) const { return row_max_[half]; }
  DEVICE float row_sum(int half) const { return lanes_sum<1, 4>(row_sum_[half]); }

  // That `update_in_place` has seen.
  DEVICE float largest_logit(int half) const { return lanes_max<1, 4>(largest_[half]); }

 private:
  static constexpr bool WIDE = P_TYPE == Type::bf16;  // its range is float32's
  // In bfloat16, this bounds a thread's probabilities in all blocks so far, so that the output cannot overflow for
  // values up to 2^104.
  static constexpr float MAX_SUM = 0x1p22f;
  // In float16, the row max follows an exponent beyond the first. A thread whose block sums to the second has none.
  static constexpr float MAX_EXPONENT = 15.5f, SAFE_SUM = 0x1p15f;
  // For so many blocks after that, a warp looks at the maximum first. That gives the same bits as a second pass.
  static constexpr int WARY_BLOCKS = 64;
  // With range to spare, even the first block speculates, on its first keys. A window or a hook would often mask those.
  static constexpr int SAMPLED_KEYS = 8;
  static constexpr bool SAMPLES_FIRST_BLOCK = WIDE && MASK != Mask::local && !SCALES_EARLY && !MASK_MOD && !BLOCK_MASK;
  // The row max is a rounded logit, but the fused multiply-add subtracts it from exact ones. From this size on, that
  // rounding error could take a probability out of range.
  static constexpr float HUGE_MAX = 0x1p22f;

  // Adds a block of bfloat16 whose probabilities were made with the old row max, and mends the rows that outgrew it.
  template <int KEYS, int OUTPUTS>
  DEVICE void accept_sums(u32* probs, float* scores, float (&added)[2], float (&output)[OUTPUTS]) {
    float totals[2] = {row_sum_[0] + added[0], row_sum_[1] + added[1]};
    if (__builtin_expect(any_lane(fmaxf(totals[0], totals[1]) > MAX_SUM || huge_), 0)) {
      float rescale[2] = {1, 1};
      int shifts[2];
      bool is_lost[2];
      UNROLL for (int half = 0; half < 2; half++) {
        const float largest = lanes_max<1, 4>(totals[half]);
        is_lost[half] = largest > 0x1p120f || is_huge(half);
        shifts[half] = largest > MAX_SUM && !is_lost[half] ? exponent_of(largest) : 0;
      }
      if (any_lane(is_lost[0] | is_lost[1])) {
        UNROLL for (int half = 0; half < 2; half++) {
          const float largest = block_max<KEYS>(scores, half);
          rescale[half] = raise_max(half, is_lost[half] ? largest : row_max_[half]);
        }
        exponentiate_at_new_max<KEYS>(probs, scores, added);
        UNROLL for (int half = 0; half < 2; half++) totals[half] = fmaf(row_sum_[half], rescale[half], added[half]);
      }
      scale_down<KEYS>(probs, shifts, totals, rescale);
      scale_rows(output, {rescale[0], rescale[1]});
    }
    UNROLL for (int half = 0; half < 2; half++) row_sum_[half] = totals[half];
  }

  // Probabilities that are large but finite are still right, and a power of two scales them exactly. That takes a tenth
  // of the instructions of a second pass.
  template <int KEYS>
  DEVICE void scale_down(u32* probs, const int (&shifts)[2], float (&totals)[2], float (&rescale)[2]) {
    u32 packed[2];
    UNROLL for (int half = 0; half < 2; half++) {
      const float factor = power_of_two(-shifts[half]);
      packed[half] = pack<Type::bf16>(factor, factor);
      row_max_[half] += shifts[half];
      totals[half] = __fmul_rn(totals[half], factor), rescale[half] *= factor;
    }
    note_huge_max();
    UNROLL for (int n = 0; n < KEYS / 4; n++) probs[n] = multiply_bf16(probs[n], packed[n % 2]);
  }

  // The same for float16.
  template <int KEYS, int OUTPUTS> DEVICE void accept_exponents(u32* probs, float* scores, float (&added)[2],
                                                                float (&output)[OUTPUTS], int& wary_blocks) {
    float2& rescale = pending_rescale_;
    const bool is_doubtful = (wary_blocks == 0) & (fmaxf(added[0], added[1]) > SAFE_SUM) | huge_;
    if (__builtin_expect(any_lane(is_doubtful | (fminf(rescale.x, rescale.y) < 1)), 0)) {
      if (any_lane(is_doubtful)) {
        const float2 more = follow<KEYS>(scores, MAX_EXPONENT);
        rescale = {rescale.x * more.x, rescale.y * more.y}, wary_blocks = WARY_BLOCKS;
        exponentiate_at_new_max<KEYS>(probs, scores, added);
      }
      scale_rows(output, rescale);
      rescale = {1, 1};
    }
    UNROLL for (int half = 0; half < 2; half++) row_sum_[half] += added[half];
  }

  DEVICE bool outgrows(float logit, int half, float threshold = RESCALE_THRESHOLD) const {
    return logit - row_max_[half] > threshold;
  }

  template <int KEYS> DEVICE bool is_outgrown_by(const float* scores, float threshold) const {
    const auto largest = [&](int half) { return __fmul_rn(thread_max<KEYS>(scores, half), to_log2_); };
    return outgrows(largest(0), 0, threshold) | outgrows(largest(1), 1, threshold);
  }

  DEVICE float follow_row(int half, float largest, float threshold = RESCALE_THRESHOLD) {
    return raise_max(half, outgrows(largest, half, threshold) ? largest : row_max_[half]);
  }

  // Raises the maxima that this block outgrows, and gives what the output so far is to be multiplied by.
  template <int KEYS> DEVICE float2 follow(const float* scores, float threshold) {
    float rescale[2];
    UNROLL for (int half = 0; half < 2; half++) {
      rescale[half] = follow_row(half, block_max<KEYS>(scores, half), threshold);
      row_sum_[half] = __fmul_rn(row_sum_[half], rescale[half]);
    }
    return {rescale[0], rescale[1]};
  }

  // Beside a huge row max, logits are rounded as it was. The other rows' scores then become their exponents.
  template <int KEYS> DEVICE Exponent exponent_at_new_max(float* scores) const {
    if (__builtin_expect(!any_lane(is_huge(0) | is_huge(1)), 1)) return exponent();
    Exponent first = exponent(), second = {1, {0, 0}};
    UNROLL for (int half = 0; half < 2; half++) {
      if (is_huge(half)) first.row_max[half] = 0, second.row_max[half] = row_max_[half];
    }
    UNROLL for (int i = 0; i < KEYS / 2; i++) scores[i] = first.of(scores[i], half_of(i));
    return second;
  }

  // Every block of a row with a huge max comes here.
  template <int KEYS> DEVICE void exponentiate_at_new_max(u32* probs, float* scores, float* sums) {
    note_huge_max();
    exponentiate<KEYS>(probs, scores, sums, exponent_at_new_max<KEYS>(scores));
  }

  DEVICE bool is_huge(int half) const { return fabsf(row_max_[half]) > HUGE_MAX && row_max_[half] != INITIAL_MAX; }
  DEVICE void note_huge_max() { huge_ = is_huge(0) | is_huge(1); }

  // Gives the factor that rescales the sum and the output so far.
  DEVICE float raise_max(int half, float logit) {
    const float old = row_max_[half];
    row_max_[half] = fmaxf(old, logit);
    return exp2_approx(old - row_max_[half]);
  }

  // Pair n is the scores 2n and 2n + 1, which lie in the row n % 2.
  DEVICE static float2 exponents(const float* scores, int n, const Exponent& exponent) {
    return {exponent.of(scores[2 * n], n % 2), exponent.of(scores[2 * n + 1], n % 2)};
  }
  DEVICE static float2 powers(float2 pair) { return {exp2_approx(pair.x), exp2_approx(pair.y)}; }
  DEVICE static void add(float* sums, int n, float2 pair) {
    sums[n % 2] = (n < 2 ? pair.x : sums[n % 2] + pair.x) + pair.y;
  }

  template <int KEYS>
  DEVICE static void exponentiate(u32* probs, const float* scores, float* sums, const Exponent& exponent) {
    UNROLL for (int n = 0; n < KEYS / 4; n++) {
      const float2 pair = powers(exponents(scores, n, exponent));
      probs[n] = pack<P_TYPE>(pair.x, pair.y);
      add(sums, n, pair);
    }
  }

  // The same, as a pipeline that ptxas may not reorder. It would hoist the wait above all the exponentials, and read
  // each of them too soon after its issue. Here they are read LAG steps later.
  template <int KEYS, int OVERLAPPED, class Wait>
  DEVICE void exponentiate_overlapped(u32* probs, const float* scores, float* sums, Wait wait_pv) const {
    constexpr int PAIRS = KEYS / 4, LAG = 3;
    float2 pairs[PAIRS] = {exponents(scores, 0, exponent())};
    const auto write = [&](int n) { probs[n] = pack<P_TYPE>(pairs[n].x, pairs[n].y); };
    // Writing starts late, and goes twice as fast until it has caught up.
    const auto written_before = [](int step) { return clamp(2 * step - OVERLAPPED, 0, larger(step - LAG, 0)); };

    UNROLL for (int step = 0; step < PAIRS; step++) {
      if (2 * step == OVERLAPPED) wait_pv();
      if (step + 1 < PAIRS) pairs[step + 1] = exponents(scores, step + 1, exponent());
      pairs[step] = powers(pairs[step]);
      if (step >= LAG) add(sums, step - LAG, pairs[step - LAG]);
      const int first = written_before(step), end = written_before(step + 1);
      if (first < end) write(first);
      if (first + 1 < end) write(first + 1);
      scheduling_barrier();
    }
    if (2 * PAIRS == OVERLAPPED) wait_pv();
    UNROLL for (int n = PAIRS - LAG; n < PAIRS; n++) add(sums, n, pairs[n]);
    UNROLL for (int n = written_before(PAIRS); n < PAIRS; n++) write(n);
  }

  template <int KEYS> DEVICE float block_max(const float* scores, int half) const {
    return __fmul_rn(lanes_max<1, 4>(thread_max<KEYS>(scores, half)), to_log2_);
  }

  template <int KEYS> DEVICE static float thread_max(const float* scores, int half) {
    float even = scores[2 * half], odd = scores[2 * half + 1];
    UNROLL for (int i = 4 + 2 * half; i < KEYS / 2; i += 4) {
      even = fmaxf(even, scores[i]);
      odd = fmaxf(odd, scores[i + 1]);
    }
    return fmaxf(even, odd);
  }

  const float to_log2_;
  float row_max_[2] = {INITIAL_MAX, INITIAL_MAX};
  float largest_[2] = {minus_infinity(), minus_infinity()};
  float row_sum_[2] = {};            // of this thread's columns alone
  float2 pending_rescale_ = {1, 1};  // of the output, from `look_first`
  bool huge_ = false;                // whether either row max is beyond HUGE_MAX
};

// Without a softmax, P is the scores themselves.
template <Type P_TYPE> class NoSoftmax {
 public:
  DEVICE explicit NoSoftmax(float) {}

  template <int KEYS> DEVICE void start_rows(const float*) {}
  template <int KEYS> DEVICE void look_first(const float*, int&) {}

  template <int KEYS, int OVERLAPPED, int OUTPUTS, class Wait>
  DEVICE void update(u32* probs, const float* scores, float (&)[OUTPUTS], int&, Wait wait_pv) {
    wait_pv();
    accumulate<KEYS>(probs, scores, {});
  }

  template <int KEYS> DEVICE bool is_outgrown(const float*) const { return false; }
  DEVICE Exponent exponent() const { return {}; }
  template <int KEYS, int OUTPUTS> DEVICE Exponent catch_up(float*, float (&)[OUTPUTS]) { return {}; }
  template <int KEYS> DEVICE void accumulate(u32* probs, const float* scores, const Exponent&) {
    UNROLL for (int i = 0; i < KEYS / 2; i += 2) {
      probs[i / 2] = pack<P_TYPE>(masked_as_zero(scores[i]), masked_as_zero(scores[i + 1]));
    }
  }

  DEVICE float row_max(int) const { return 0; }
  DEVICE float row_sum(int) const { return 1; }
};

template <Type P_TYPE, bool NORMALISES = SOFTMAX> struct Softmax : OnlineSoftmax<P_TYPE> {
  using OnlineSoftmax<P_TYPE>::OnlineSoftmax;
};
template <Type P_TYPE> struct Softmax<P_TYPE, false> : NoSoftmax<P_TYPE> {
  using NoSoftmax<P_TYPE>::NoSoftmax;
};
