// A query row's result over some of its keys, and the merging of such results.
#pragma once
#include "common/logits.cuh"
#include "ptx/warp.cuh"

// A slice is the four columns of a row that one thread merges. Of a row in an accumulator, a thread has two and two in
// every 16. So a whole warp calls this, and its lanes trade pairs.
DEVICE float4 slice_of(const float* fragment) {
  const bool is_odd = lane() % 2;
  const float a = __shfl_xor_sync(ALL_LANES, is_odd ? fragment[0] : fragment[4], 1);
  const float b = __shfl_xor_sync(ALL_LANES, is_odd ? fragment[1] : fragment[5], 1);
  return {is_odd ? a : fragment[0], is_odd ? b : fragment[1], is_odd ? fragment[4] : a, is_odd ? fragment[5] : b};
}
DEVICE int first_slice_of_lane() { return lane() % 2 * 2 + lane() / 2 % 2; }

// The rows of MLA and of sparse attention go straight from registers to L2, which is slow to take part of a sector.
struct alignas(QV || INDICES ? 128 : 16) PartialRow {
  float4 output[HEAD_DIM_V / 4];  // not yet divided by the sum
  float4 max_and_sum;             // two words spare, which also spread the rows over the banks of shared memory

  // COUNT slices, which divide the row evenly from `first` on. Returns the max and the sum.
  template <int COUNT> DEVICE float2 read(int first, float4* slices) const {
    constexpr int ALL = HEAD_DIM_V / 4, STEP = ceil_div(ALL, COUNT);
    UNROLL for (int n = 0; n < COUNT; n++) {
      slices[n] = output[ALL % COUNT ? min(first + n * STEP, ALL - 1) : first + n * STEP];
    }
    return *reinterpret_cast<const float2*>(&max_and_sum);
  }

  // From a row of an accumulator of COUNT columns.
  template <int FIRST, int COUNT> DEVICE void store_pairs(const float* fragment) {
    float2* const to = reinterpret_cast<float2*>(output) + FIRST / 2 + lane() % 4;
    UNROLL for (int i = 0; i < smaller(COUNT, HEAD_DIM_V - FIRST) / 2; i += 4) to[i] = {fragment[i], fragment[i + 1]};
  }

  // The same by slices, for a whole warp. That takes more instructions, and half the requests to L2.
  template <int FIRST, int COUNT> DEVICE void store_slices_if(bool exists, const float* fragment) {
    UNROLL for (int i = 0; i < COUNT / 16; i++) {
      const float4 numbers = slice_of(fragment + 8 * i);
      const int slice = FIRST / 4 + first_slice_of_lane() + 4 * i;
      if (exists && (FIRST + 16 * (i + 1) <= HEAD_DIM_V || slice < HEAD_DIM_V / 4)) output[slice] = numbers;
    }
  }
};

struct PartialSlice {
  float4 output = {};
  float row_max = INITIAL_MAX, row_sum = 0;

  DEVICE void store(PartialRow& row, int slice) const {
    row.output[slice] = output;
    if (slice == 0) row.max_and_sum = {row_max, row_sum};
  }

  // `part` must not have a higher row max.
  DEVICE void add(const PartialSlice& part) {
    const float rescale = exp2_approx(part.row_max - row_max);
    add_scaled(output, rescale, part.output);
    row_sum = fmaf(rescale, part.row_sum, row_sum);
  }

  // The order is fixed, so the bits never depend on timing.
  template <int COUNT> DEVICE PartialSlice with(const PartialSlice (&parts)[COUNT]) const {
    PartialSlice total{{}, row_max};
    UNROLL for (const PartialSlice& part : parts) total.row_max = fmaxf(total.row_max, part.row_max);
    total.add(*this);
    UNROLL for (const PartialSlice& part : parts) total.add(part);
    return total;
  }
};
