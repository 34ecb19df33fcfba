// Multi-head latent attention (MLA), with `qv` or with indices: the values are also most of the key.
// See docs/design/mla.md.
//
// With `p.stream_k` the grid is (Q tiles, work ranges), and merge.cuh finishes the requests that are split. Otherwise
// it is (Q tiles, 1, requests), and with indices a CTA may take several requests.
#pragma once
#include "sm90/mla/pv_warpgroup.cuh"
#include "sm90/mla/qk_warpgroup.cuh"

extern "C" __global__ __launch_bounds__(2 * WARPGROUP, 1) void mla(const __grid_constant__ Params p) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];

  if (threadIdx.x == 0) shared.init();
  if (threadIdx.x == WARP) KeyLoader::prefetch(p);
  __syncthreads();
  fetch_parameters(p);
  pdl_wait();
  pdl_launch_dependents();

  if (uniform(threadIdx.x / WARPGROUP) == 0) run_pv_warpgroup(p, shared);
  else run_qk_warpgroup(p, shared);
}
