// Attention for many queries a request, on Hopper's tensor cores. docs/kernels.md explains the design.
//
// One thread block stays on each multiprocessor. Its first warpgroup has a warp for each kind of supply: tiles,
// queries, keys and values. The others, the consumers, do the arithmetic with the registers that the first gives up.
// Over an fp8 cache, one more warpgroup stands between them and widens the blocks.
#pragma once
#include "prefill/blocks.cuh"
#include "prefill/consumer.cuh"
#include "prefill/queries.cuh"
#include "prefill/scheduler.cuh"

constexpr int WIDENERS = CACHE == Type::e4m3;

extern "C" __global__ __launch_bounds__((1 + WIDENERS + CONSUMERS) * WARPGROUP,
                                        1) void prefill(const __grid_constant__ Params p) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  const int warp = uniform(threadIdx.x / WARP);

  if (threadIdx.x == 0) shared.init();
  if (threadIdx.x == WARP) {
    prefetch(p.q);
    prefetch(p.k);
    prefetch(p.v);
    prefetch(p.out);
  }
  __syncthreads();
  // In a mixed batch the predecessor is the decode kernel, which started us only once the inputs were ready. We run
  // beside it, and must only not end before it.
  if (!p.decode_tokens) wait_for_predecessor();
  let_successor_start();

  if (warp < 4) {
    give_up_registers<SUPPLIER_REGISTERS>();
    if (warp == 0) schedule_tiles(p, shared);
    else if (warp == 1) stream_keys(p, shared);
    else if (warp == 2) stream_values(p, shared);
    else if (elected()) move_queries_and_outputs(p, shared);
    if (warp == 0) wait_for_predecessor();
  } else if (WIDENERS && warp < 8) {
    give_up_registers<SUPPLIER_REGISTERS>();
    widen_blocks(shared);
  } else {
    claim_registers<CONSUMER_REGISTERS>();
    consume_tiles(p, shared, warp / 4 - 1 - WIDENERS);
  }
}
