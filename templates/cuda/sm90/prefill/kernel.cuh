// Attention for many queries a request, on Hopper's tensor cores. docs/kernels.md explains the design.
//
// One thread block stays on each multiprocessor. Its first warpgroup has a warp for each kind of supply: tiles,
// queries, keys and values. The others, the consumers, do the arithmetic with the registers that the first gives up.
// Two jobs are too much for a warp, and bring in a helper warpgroup: widening an fp8 cache, or else gathering small
// pages.
#pragma once
#include "sm90/prefill/consumer.cuh"
#include "sm90/prefill/kv_producer.cuh"
#include "sm90/prefill/merge.cuh"
#include "sm90/prefill/q_producer.cuh"
#include "sm90/prefill/tile_scheduler.cuh"

constexpr int HELPERS = CACHE == Type::e4m3 || GATHERERS > 1, THREADS = (1 + HELPERS + CONSUMERS) * WARPGROUP;

extern "C" __global__ __launch_bounds__(THREADS, 1) void prefill(const __grid_constant__ Params p) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  const int warp = uniform(threadIdx.x / WARP);

  if (threadIdx.x == 0) shared.init();
  if (threadIdx.x == WARP) {
    prefetch(p.q);
    prefetch(p.k);
    prefetch(p.v);
    prefetch(p.out_map);
  }
  __syncthreads();
  // In a mixed batch the predecessor is the decode kernel, which started us only once the inputs were ready. We run
  // beside it, and must only not end before it. The launcher lets no other kernel of ours come between the two.
  if (!p.decode_tokens) wait_for_predecessor();
  let_successor_start();

  if (warp < 4) {
    give_up_registers<SUPPLIER_REGISTERS>();
    if (warp == 0) schedule_tiles(p, shared);
    else if (warp == 1 && GATHERERS == 1) stream_keys(p, shared);
    else if (warp == 2 && GATHERERS == 1) stream_values(p, shared);
    else if (warp == 3 && elected()) move_queries_and_outputs(p, shared);
    if (warp == 0) wait_for_predecessor();
  } else if (HELPERS && warp < 8) {
    give_up_registers<SUPPLIER_REGISTERS>();
    if constexpr (GATHERERS == 1) widen_blocks(shared);
    else if (warp < 4 + GATHERERS) stream_keys(p, shared);
    else stream_values(p, shared);
  } else {
    claim_registers<CONSUMER_REGISTERS>();
    consume_tiles(p, shared, warp / 4 - 1 - HELPERS);
    if constexpr (CAN_CUT) merge_pieces(p, shared.cuts, threadIdx.x - (1 + HELPERS) * WARPGROUP);
  }
}
