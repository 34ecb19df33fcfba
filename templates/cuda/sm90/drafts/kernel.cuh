// Attention for too many rows a request for the decode kernel, and too few for prefill's tiles, as when a server
// verifies drafts: a wgmma tile of 64 rows on the stream-K partition. See docs/design/decode.md.
#pragma once
#include "sm90/drafts/consumer.cuh"
#include "sm90/drafts/producer.cuh"

constexpr bool SHARES_REGISTERS = CTAS_PER_SM > 1;

extern "C" __global__ __launch_bounds__(2 * WARPGROUP, CTAS_PER_SM) void drafts(const __grid_constant__ Params p) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];

  if (threadIdx.x == 0) shared.init();
  if (threadIdx.x == WARP) prefetch_tensor_map(p.k), prefetch_tensor_map(p.v);
  __syncthreads();
  Scheduler::start_kernel(p);

  if (uniform(threadIdx.x / WARPGROUP) == 0) {
    if constexpr (SHARES_REGISTERS) setmaxnreg_dec<56>();
    run_producer(p, shared);
  } else {
    if constexpr (SHARES_REGISTERS) setmaxnreg_inc<200>();
    run_consumer(p, shared);
  }
}
