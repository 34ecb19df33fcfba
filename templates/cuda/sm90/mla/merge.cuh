// Merges the pieces of requests, a thread block to a row. One request's partial rows can fill megabytes here, far too
// much for the last thread block to read alone, as it does in the decode kernel.
#pragma once
#include "common/scratch.cuh"
#include "common/stream_k.cuh"

extern "C" __global__ __launch_bounds__(HEAD_DIM_V / 4) void merge(const __grid_constant__ Params p) {
  const int request_index = blockIdx.x, slice = threadIdx.x;
  const Piece whole = Piece::whole(p, request_index);  // the latent kernel started us once these were ready
  let_successor_start();

  ROLLED for (u32 flat = blockIdx.y; flat < p.units * p.scratch_rows; flat += gridDim.y) {
    const int index = flat / p.scratch_rows, row = flat % p.scratch_rows;
    const Unit unit(p, whole, index);
    if (!is_served(p, whole.request) || row >= unit.rows) continue;
    const RowResult result(p, unit.row(row));
    wait_for_predecessor();
    const Range shares = shares_of_requests(p)[request_index];
    if (shares.end - shares.begin == 1) return;
    result.store(p, slice, merged_pieces<4>(p, shares, index, row, slice));
  }
  wait_for_predecessor();  // or a launch after this one could start before the latent kernel has ended
}
