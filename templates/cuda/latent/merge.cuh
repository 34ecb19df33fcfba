// Merges the pieces of requests, a thread block to a row. One request's partial rows can fill megabytes here, far too
// much for the last thread block to read alone, as it does in the decode kernel.
#pragma once
#include "attention/partial.cuh"
#include "ptx/warp.cuh"

extern "C" __global__ __launch_bounds__(HEAD_DIM_V / 4) void merge(const __grid_constant__ Params p) {
  wait_for_predecessor();
  let_successor_start();
  const int request_index = blockIdx.x, slice = threadIdx.x;
  const Request request = Request::read(p, request_index);
  const Range shares = shares_of_requests(p)[request_index];  // not written if the request has no query
  if (request.q_length == 0 || request.q_length > p.decode_tokens || shares.end - shares.begin == 1) return;

  for (int flat = blockIdx.y; flat < p.units * p.scratch_rows; flat += gridDim.y) {
    const int index = flat / p.scratch_rows, row = flat % p.scratch_rows;
    const Unit unit(p, request, request_index, index);
    if (row >= unit.rows) continue;
    store_result(p, unit.row(row), slice, merged_pieces<4>(p, shares, index, row, slice));
  }
}
