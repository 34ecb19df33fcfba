// Merges the splits of requests. One request's partial rows can fill megabytes here, far too much for the last CTA to
// read alone, as it does in the decode kernel.
//
// With few splits of many rows, the time is that of the instructions, so a thread takes four slices of a row. Otherwise
// it is that of the loads, so a thread takes one, and adjacent lanes may divide its splits among them.
#pragma once
#include "common/merged_slices.cuh"
#include "common/scratch.cuh"
#include "common/stream_k.cuh"

template <int SLICES, int AT_ONCE>
DEVICE void merge_rows(const Params& p, const Split& whole, Range ranges, LaneGroups groups) {
  constexpr int STEP = ceil_div(HEAD_DIM_V / 4, SLICES);
  const u32 tasks = p.q_tiles * p.scratch_rows * STEP << groups.log2_count;
  ROLLED for (u32 first = blockIdx.y * WARPGROUP; first < tasks; first += gridDim.y * WARPGROUP) {
    const u32 task = first + threadIdx.x, place = min(task, tasks - 1) >> groups.log2_count;
    const int index = Divisor{u64(p.by_scratch_rows)}.quotient(place / STEP), slice = place % STEP;
    const int row = place / STEP - index * p.scratch_rows;
    const QTile tile(p, whole, index);
    // Lanes with no row must still take part in the shuffles. They read one that is known to have been written.
    const bool has_row = task < tasks && row < tile.rows;
    const PartialRows partials(p, ranges, index * has_row);
    const MergedSlices<SLICES, AT_ONCE> merged(ranges.size(), groups, [&](int split, float4* slices) {
      return partials.at(split, row * has_row).read<SLICES>(slice, slices);
    });
    if (has_row && groups.mine() == 0) merged.template store<STEP>(p, tile.row(row), slice);
  }
}

extern "C" __global__ __launch_bounds__(WARPGROUP) void merge(const __grid_constant__ Params p) {
  const int request_index = blockIdx.x;
  const Split whole = Split::whole(p, request_index);  // the attention kernel started us once these were ready
  pdl_launch_dependents();
  pdl_wait();
  if (!is_served(p, whole.request)) return;
  const Range ranges = ranges_of_requests(p)[request_index];
  if (ranges.size() == 1) return;
  const bool has_many_rows = p.q_tiles * p.scratch_rows * (HEAD_DIM_V / 4) > gridDim.y * WARPGROUP;
  const bool has_few_splits = p.log2_merge_lanes == 0 && ranges.size() <= 4;
  if (has_many_rows && has_few_splits) merge_rows<4, 2>(p, whole, ranges, {0, 0});
  else merge_rows<1, 4>(p, whole, ranges, {0, p.log2_merge_lanes});
}
