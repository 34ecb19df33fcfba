// Multi-head latent attention (MLA) with `qv`: the values are also most of the key.
// docs/kernels.md explains the design.
//
// With `p.balances` the grid is (units, shares), and sm90/mla/merge.cuh finishes the requests that are cut into pieces.
// Otherwise it is (units, 1, requests).
#pragma once
#include "sm90/mla/pv_warpgroup.cuh"
#include "sm90/mla/qk_warpgroup.cuh"

extern "C" __global__ __launch_bounds__(2 * WARPGROUP, 1) void mla(const __grid_constant__ Params p) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];

  if (threadIdx.x == 0) shared.init();
  if (threadIdx.x == WARP) {
    prefetch(p.k);
    prefetch(p.v);
  }
  __syncthreads();
  fetch_parameters(p);
  wait_for_predecessor();
  let_successor_start();

  if (uniform(threadIdx.x / WARPGROUP) == 0) supply_and_accumulate(p, shared);
  else score_jobs(p, shared);
}
