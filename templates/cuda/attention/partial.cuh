// A query row's result over some of its keys, and the merging of such results.
#pragma once
#include "attention/logits.cuh"
#include "attention/unit.cuh"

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

  // Merges `count` rows, `stride` bytes apart, into `total`. The order is fixed, so the bits never depend on timing.
  // AT_ONCE rows are loaded in one round trip.
  template <int AT_ONCE>
  DEVICE static PartialSlice merged(const PartialRow* rows, u32 stride, int count, int slice, PartialSlice total = {}) {
    ROLLED for (int first = 0; first < count; first += AT_ONCE) {
      PartialSlice parts[AT_ONCE], next;
      next.base = total.base;
      UNROLL for (int i = 0; i < AT_ONCE; i++) {
        const char* const row = reinterpret_cast<const char*>(rows) + min(first + i, count - 1) * stride;
        parts[i] = of(*reinterpret_cast<const PartialRow*>(row), slice);
        if (first + i >= count) parts[i].base = minus_infinity();  // a branch around `add` would delay the load
        next.base = fmaxf(next.base, parts[i].base);
      }
      next.add(total);
      UNROLL for (const PartialSlice& part : parts) next.add(part);
      total = next;
    }
    return total;
  }
};

// A share has at most two pieces that are not whole requests: one that began in an earlier share, and
// one that begins here.
DEVICE PartialRow& partial_row(const Params& p, Range shares, int share, int unit, int row) {
  const int place = 2 * share + (share == shares.begin);
  return static_cast<PartialRow*>(p.partials)[(place * p.units + unit) * p.scratch_rows + row];
}

template <int AT_ONCE> DEVICE PartialSlice merged_pieces(const Params& p, Range shares, int unit, int row, int slice) {
  const PartialSlice first = PartialSlice::of(partial_row(p, shares, shares.begin, unit, row), slice);
  const u32 stride = 2 * p.units * p.scratch_rows * sizeof(PartialRow);
  const PartialRow* const rest = &partial_row(p, shares, shares.begin + 1, unit, row);
  return PartialSlice::merged<AT_ONCE>(rest, stride, shares.end - shares.begin - 1, slice, first);
}

DEVICE char* output_row(const Params& p, const QueryRow& row) {
  return row.in(p.out, p.out_batch_stride, p.out_row_stride, p.out_head_stride);
}

// All that ending a row takes but its sums, so that it can be fetched while those are on their way.
class RowResult {
 public:
  DEVICE RowResult(const Params& p, const QueryRow& row)
      : p_(p),
        row_(row),
        output_(reinterpret_cast<uint2*>(output_row(p, row))),
        sink_(sink_of(p, row.head)),
        descale_(value_descale(p, row.request, row.kv_head)) {}

  DEVICE void store(int slice, const PartialSlice& all) const {
    const RowEnd end = RowEnd::of(all.base, all.sum, sink_);
    const float factor = end.factor * descale_;
    output_[slice] = {pack<OUTPUT>(all.output.x * factor, all.output.y * factor),
                      pack<OUTPUT>(all.output.z * factor, all.output.w * factor)};
    if (p_.lse && slice == 0) store_lse(p_, row_.request, row_.head, row_.row, end.lse);
  }

 private:
  const Params& p_;
  const QueryRow row_;
  uint2* const output_;
  const float sink_, descale_;
};

DEVICE void store_result(const Params& p, const QueryRow& row, int slice, const PartialSlice& all) {
  RowResult(p, row).store(slice, all);
}

// For a merge in a launch of its own. They follow the partial rows.
template <class P> DEVICE Range* shares_of_requests(const P& p) {
  return reinterpret_cast<Range*>(static_cast<char*>(p.partials) + p.partial_bytes);
}
