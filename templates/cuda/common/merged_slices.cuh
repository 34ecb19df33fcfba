// One thread's slices of a row, merged over its splits. This code runs once for a row, so its length is its time: the
// slices share their addresses and their weights.
#pragma once
#include "common/epilogue.cuh"
#include "ptx/warp.cuh"

// Some lanes of a warp divide the splits of the same slices. They differ in the bits of their numbers from `first` on.
struct LaneGroups {
  int log2_first, log2_count;

  DEVICE int mine() const { return lane() >> log2_first & (1 << log2_count) - 1; }

  template <class F> DEVICE void across(F f) const {
    ROLLED for (int bit = 1 << log2_first; bit < 1 << log2_first + log2_count; bit *= 2) f(bit);
  }
};

template <int SLICES, int AT_ONCE> class MergedSlices {
 public:
  // A whole warp makes them. `read(split, slices)` gives that split's max and sum. The order is fixed, so the bits
  // never depend on timing.
  template <class Read> DEVICE MergedSlices(int splits, LaneGroups groups, Read read) {
    ROLLED for (int first = 0; first < splits; first += AT_ONCE << groups.log2_count) {
      float4 parts[AT_ONCE][SLICES];
      float2 stats[AT_ONCE];
      float new_max = row_max_;
      UNROLL for (int i = 0; i < AT_ONCE; i++) {
        const int split = first + (i << groups.log2_count) + groups.mine();
        stats[i] = read(min(split, splits - 1), parts[i]);
        if (split >= splits) stats[i].x = minus_infinity();  // a branch would delay the loads
        new_max = fmaxf(new_max, stats[i].x);
      }
      groups.across([&](int bit) { new_max = fmaxf(new_max, __shfl_xor_sync(ALL_LANES, new_max, bit)); });
      const float rescale = exp2_approx(row_max_ - new_max);
      row_max_ = new_max;
      for_each_sum([&](float& sum) { sum *= rescale; });
      UNROLL for (int i = 0; i < AT_ONCE; i++) {
        const float weight = exp2_approx(stats[i].x - row_max_);
        row_sum_ = fmaf(weight, stats[i].y, row_sum_);
        UNROLL for (int n = 0; n < SLICES; n++) add_scaled(output_[n], weight, parts[i][n]);
      }
    }
    groups.across([&](int bit) { for_each_sum([&](float& sum) { sum += __shfl_xor_sync(ALL_LANES, sum, bit); }); });
  }

  // They are the row's slices from `first` on, STEP apart. Some may lie past its end.
  template <int STEP> DEVICE void store(const Params& p, const QueryRow& row, int first) const {
    const RowEpilogue epilogue(p, row);
    for_each_slice<STEP>(first, [&](int slice, const PartialSlice& merged) { epilogue.store(p, slice, merged); });
  }
  template <int STEP> DEVICE void store(PartialRow& row, int first) const {
    for_each_slice<STEP>(first, [&](int slice, const PartialSlice& merged) { merged.store(row, slice); });
  }

  template <int STEP, class F> DEVICE void for_each_slice(int first, F f) const {
    UNROLL for (int n = 0; n < SLICES; n++) {
      if (HEAD_DIM_V / 4 % (SLICES * STEP) == 0 || first + n * STEP < HEAD_DIM_V / 4) {
        f(first + n * STEP, PartialSlice{output_[n], row_max_, row_sum_});
      }
    }
  }

 private:
  template <class F> DEVICE void for_each_sum(F f) {
    f(row_sum_);
    UNROLL for (float4& slice : output_) f(slice.x), f(slice.y), f(slice.z), f(slice.w);
  }

  float4 output_[SLICES] = {};
  float row_max_ = INITIAL_MAX, row_sum_ = 0;
};
