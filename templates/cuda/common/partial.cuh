// A query row's result over some of its keys, and the merging of such results.
#pragma once
#include "common/logits.cuh"

struct PartialRow {
  float4 output[HEAD_DIM_V / 4];  // not yet divided by the sum
  float4 base_and_sum;            // two words spare, which also spread the rows over the banks of shared memory
};

// One thread's four columns of a row.
struct PartialSlice {
  float4 output = {};
  float base = NO_KEY_YET, sum = 0;

  DEVICE static PartialSlice of(const PartialRow& row, int slice) {
    const float2 ends = *reinterpret_cast<const float2*>(&row.base_and_sum);
    return {row.output[slice], ends.x, ends.y};
  }

  DEVICE void store(PartialRow& row, int slice) const {
    row.output[slice] = output;
    if (slice == 0) row.base_and_sum = {base, sum};
  }

  // `part` must not have a higher base.
  DEVICE void add(const PartialSlice& part) {
    const float shrink = exp2_approx(part.base - base);
    output = {fmaf(shrink, part.output.x, output.x), fmaf(shrink, part.output.y, output.y),
              fmaf(shrink, part.output.z, output.z), fmaf(shrink, part.output.w, output.w)};
    sum = fmaf(shrink, part.sum, sum);
  }

  // The order is fixed, so the bits never depend on timing.
  template <int COUNT> DEVICE PartialSlice with(const PartialSlice (&parts)[COUNT]) const {
    PartialSlice total{{}, base};
    UNROLL for (const PartialSlice& part : parts) total.base = fmaxf(total.base, part.base);
    total.add(*this);
    UNROLL for (const PartialSlice& part : parts) total.add(part);
    return total;
  }

  // Merges `count` rows, `stride` bytes apart, into `total`. AT_ONCE rows are loaded in one round trip.
  template <int AT_ONCE>
  DEVICE static PartialSlice merged(const PartialRow* rows, u32 stride, int count, int slice, PartialSlice total = {}) {
    ROLLED for (int first = 0; first < count; first += AT_ONCE) {
      PartialSlice parts[AT_ONCE];
      UNROLL for (int i = 0; i < AT_ONCE; i++) {
        const char* const row = reinterpret_cast<const char*>(rows) + min(first + i, count - 1) * stride;
        parts[i] = of(*reinterpret_cast<const PartialRow*>(row), slice);
        if (first + i >= count) parts[i].base = minus_infinity();  // a branch around `add` would delay the load
      }
      total = total.with(parts);
    }
    return total;
  }
};
