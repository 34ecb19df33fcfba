// Attention for too many rows a request for the decode kernel, and too few for prefill's tiles, as when a server
// verifies drafts: a wgmma tile of 64 or 128 rows on the stream-K partition. See docs/design/decode.md.
#pragma once
#include "sm90/drafts/consumer.cuh"
#include "sm90/drafts/producer.cuh"

constexpr bool SHARES_REGISTERS = CONSUMERS * CTAS_PER_SM > 1;

extern "C" __global__ __launch_bounds__((1 + CONSUMERS) * WARPGROUP,
                                        CTAS_PER_SM) void drafts(const __grid_constant__ Params p) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];

  if (threadIdx.x == 0) shared.init();
  if (threadIdx.x == WARP) prefetch_tensor_map(p.k), prefetch_tensor_map(p.v);
  __syncthreads();
  Scheduler::start_kernel(p);

  const int warpgroup = uniform(threadIdx.x / WARPGROUP);
  if (warpgroup == 0) {
    if constexpr (SHARES_REGISTERS) setmaxnreg_dec<56>();
    run_producer(p, shared);
  } else {
    if constexpr (SHARES_REGISTERS) setmaxnreg_inc<CONSUMERS == 1 ? 200 : 224>();
    run_consumer(p, shared, CONSUMERS == 1 ? 0 : warpgroup - 1);
  }
}
