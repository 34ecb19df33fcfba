// Attention for many queries a request, on wgmma. See docs/design/prefill.md.
//
// The kernel is persistent, with one CTA to an SM, and warp-specialised. The producer warpgroup has a warp each for
// tiles, keys, values and queries. The other warpgroups, the consumers, do the arithmetic with the registers that it
// gives up. Two jobs are too much for a warp, and bring in a second producer warpgroup: upcasting an fp8 cache, or else
// gathering small pages.
#pragma once
#include "common/tiles/merge.cuh"
#include "sm90/prefill/consumer.cuh"
#include "sm90/prefill/kv_producer.cuh"
#include "sm90/prefill/q_producer.cuh"
#include "sm90/prefill/tile_scheduler.cuh"

constexpr int PRODUCERS = KV_TYPE == Type::e4m3 || GATHER_WARPS > 1 ? 2 : 1;
constexpr int THREADS = (PRODUCERS + CONSUMERS) * WARPGROUP;

extern "C" __global__ __launch_bounds__(THREADS, 1) void prefill(const __grid_constant__ Params p) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  const int warp = uniform(threadIdx.x / WARP);

  if (threadIdx.x == 0) shared.init();
  if (threadIdx.x == WARP) {
    prefetch_tensor_map(p.q);
    prefetch_tensor_map(p.k);
    prefetch_tensor_map(p.v);
    prefetch_tensor_map(p.out_map);
  }
  fetch_parameters(p);
  if (warp == 2) prefetch_page_table(p);
  __syncthreads();
  // In a mixed batch the predecessor is the decode kernel, which started us only once the inputs were ready. We run
  // beside it, and must only not end before it. The launcher lets no other kernel of ours come between the two.
  if (!p.decode_tokens) pdl_wait();
  pdl_launch_dependents();

  if (warp < 4) {
    const int claim = warp == 0 ? claim_early(p) : 0;
    if (warp == 0) start_order(p, shared.order, shared.splitting);  // while it still has the registers
    setmaxnreg_dec<PRODUCER_REGISTERS>();
    if (warp == 0) schedule_tiles(p, shared, claim), pdl_wait();
    else if (warp == 1 && GATHER_WARPS == 1) produce_keys(p, shared);
    else if (warp == 2 && GATHER_WARPS == 1) produce_values(p, shared);
    else if (warp == 3 && elect_one()) load_queries_and_store_outputs(p, shared);
  } else if (PRODUCERS == 2 && warp < 8) {
    setmaxnreg_dec<PRODUCER_REGISTERS>();
    if constexpr (GATHER_WARPS == 1) upcast_blocks(shared);
    else if (warp < 4 + GATHER_WARPS) produce_keys(p, shared);
    else produce_values(p, shared);
  } else {
    setmaxnreg_inc<CONSUMER_REGISTERS>();
    consume_tiles(p, shared, warp / 4 - PRODUCERS);
    if constexpr (CAN_SPLIT) merge_splits(p, shared.splitting, threadIdx.x - PRODUCERS * WARPGROUP);
  }
}
