// The gradients of attention, on wgmma. See docs/design/backward.md.
//
// The kernel is persistent, with one CTA to an SM, and warp-specialised. The producer warpgroup has two warps that
// load and two that write. The other two warpgroups, the consumers, do the arithmetic with the registers that it gives
// up. preprocess.cuh runs before it, and postprocess.cuh after it.
#pragma once
#include "sm90/backward/consumer.cuh"
#include "sm90/backward/writer.cuh"

constexpr int PRODUCER_REGISTERS = 24, CONSUMER_REGISTERS = 240;

extern "C" __global__ __launch_bounds__((1 + CONSUMERS) * WARPGROUP,
                                        1) void backward(const __grid_constant__ Params p) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  const int warp = uniform(threadIdx.x / WARP);

  if (threadIdx.x == 0) shared.init();
  if (threadIdx.x == WARP) {
    prefetch_tensor_map(p.q);
    prefetch_tensor_map(p.k);
    prefetch_tensor_map(p.v);
    prefetch_tensor_map(p.dout);
  }
  __syncthreads();
  pdl_wait();
  pdl_launch_dependents();

  if (warp < WARPS_PER_GROUP) {
    setmaxnreg_dec<PRODUCER_REGISTERS>();
    if (!elect_one()) return;
    if (warp == 0) claim_tiles_and_load_queries(p, shared);
    else if (warp == 1) load_keys_and_values(p, shared);
    else Writer(p, shared, warp - 2).run();
  } else {
    setmaxnreg_inc<CONSUMER_REGISTERS>();
    const int consumer = warp / WARPS_PER_GROUP - 1;
    if constexpr (!SPLITS_ROLES) Consumer<Role::both>(p, shared, consumer).run();
    else if (consumer == 0) Consumer<Role::values>(p, shared, 0).run();
    else Consumer<Role::keys>(p, shared, 1).run();
  }
}
