// Merges the splits of requests, a CTA to a row. One request's partial rows can fill megabytes here, far too much for
// the last CTA to read alone, as it does in the decode kernel.
#pragma once
#include "common/scratch.cuh"
#include "common/stream_k.cuh"

extern "C" __global__ __launch_bounds__(HEAD_DIM_V / 4) void merge(const __grid_constant__ Params p) {
  const int request_index = blockIdx.x, slice = threadIdx.x;
  const Split whole = Split::whole(p, request_index);  // the MLA kernel started us once these were ready
  pdl_launch_dependents();

  ROLLED for (u32 flat = blockIdx.y; flat < p.q_tiles * p.scratch_rows; flat += gridDim.y) {
    const int index = flat / p.scratch_rows, row = flat % p.scratch_rows;
    const QTile tile(p, whole, index);
    if (!is_served(p, whole.request) || row >= tile.rows) continue;
    const RowEpilogue epilogue(p, tile.row(row));
    pdl_wait();
    const Range ranges = ranges_of_requests(p)[request_index];
    if (ranges.end - ranges.begin == 1) return;
    epilogue.store(p, slice, merged_splits<4>(p, ranges, index, row, slice));
  }
  pdl_wait();  // or a launch after this one could start before the MLA kernel has ended
}
