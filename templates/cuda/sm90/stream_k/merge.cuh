// Merges the splits of requests. One request's partial rows can fill megabytes here, far too much for the last CTA to
// read alone, as it does in the decode kernel.
//
// A thread takes a slice of a row. Where splits are many, adjacent lanes share a slice, and divide its splits among
// them.
#pragma once
#include "common/scratch.cuh"
#include "common/stream_k.cuh"

constexpr int SLICES = HEAD_DIM_V / 4, AT_ONCE = 4;

// The order is fixed, so the bits never depend on timing.
DEVICE PartialSlice merged_slice(const Params& p, Range ranges, int tile, int row, int slice) {
  const int lanes = 1 << p.log2_merge_lanes;
  PartialSlice total;
  ROLLED for (int first = ranges.begin + (lane() & lanes - 1); first < ranges.end; first += AT_ONCE * lanes) {
    PartialSlice parts[AT_ONCE];
    UNROLL for (int i = 0; i < AT_ONCE; i++) {
      const int range = first + i * lanes;
      parts[i] = PartialSlice::of(partial_row(p, ranges, range < ranges.end ? range : first, tile, row), slice);
      if (range >= ranges.end) parts[i].row_max = minus_infinity();  // a branch around `add` would delay the load
    }
    total = total.with(parts);
  }
  ROLLED for (int bit = 1; bit < lanes; bit *= 2) {
    const auto other = [&](float mine) { return __shfl_xor_sync(ALL_LANES, mine, bit); };
    const auto [x, y, z, w] = total.output;
    const PartialSlice part[] = {
        {{other(x), other(y), other(z), other(w)}, other(total.row_max), other(total.row_sum)}};
    total = total.with(part);
  }
  return total;
}

extern "C" __global__ __launch_bounds__(WARPGROUP) void merge(const __grid_constant__ Params p) {
  const int request_index = blockIdx.x, log2_lanes = p.log2_merge_lanes, last_lane = (1 << log2_lanes) - 1;
  const Split whole = Split::whole(p, request_index);  // the attention kernel started us once these were ready
  pdl_launch_dependents();
  pdl_wait();
  if (!is_served(p, whole.request)) return;
  const Range ranges = ranges_of_requests(p)[request_index];
  if (ranges.end - ranges.begin == 1) return;

  const u32 tasks = p.q_tiles * p.scratch_rows * SLICES << log2_lanes;
  ROLLED for (u32 first = blockIdx.y * WARPGROUP; first < tasks; first += gridDim.y * WARPGROUP) {
    const u32 task = first + threadIdx.x, flat = (task >> log2_lanes) / SLICES;
    const int index = flat / p.scratch_rows, row = flat % p.scratch_rows, slice = (task >> log2_lanes) % SLICES;
    const QTile tile(p, whole, index);
    // Lanes with no row must still take part in the shuffles, so they merge no split.
    const bool has_row = task < tasks && row < tile.rows;
    const PartialSlice total = merged_slice(p, has_row ? ranges : Range{0, 0}, index, row, slice);
    if (has_row && (lane() & last_lane) == 0) store_result(p, tile.row(row), slice, total);
  }
}
