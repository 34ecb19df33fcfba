// Multi-head latent attention (MLA) with `qv`: the values are also most of the key.
// docs/kernels.md explains the design.
//
// The grid is (units, shares). Requests that are cut into pieces are finished by latent/merge.cuh.
#pragma once
#include "latent/consumers.cuh"
#include "latent/supply.cuh"

extern "C" __global__ __launch_bounds__(3 * WARPGROUP, 1) void latent(const __grid_constant__ Params p) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  const int warpgroup = uniform(threadIdx.x / WARPGROUP);

  if (threadIdx.x == 0) shared.init();
  __syncthreads();
  wait_for_predecessor();
  let_successor_start();
  Share share(p, shared.line_lengths);

  if (warpgroup == 0) {
    give_up_registers<72>();
    supply(p, shared, share);
  } else {
    claim_registers<216>();
    if (warpgroup == 1) score_and_accumulate(p, shared, share);
    else accumulate(p, shared, share);
  }
}
