// MLA and sparse attention over an fp8 cache, with the products' operands swapped: S^T = K Q^T and O^T = V^T P^T. The
// cache is then the operand that comes from registers, and is upcast on its way there. See docs/design/swapped.md.
#pragma once
#include "sm90/swapped/pv_warpgroups.cuh"
#include "sm90/swapped/qk_warpgroup.cuh"

DEVICE void run_producer(const Params& p, Shared& shared) {
  Scheduler scheduler(p, shared.scheduler);
  ROLLED for (u32 iter = 0, item = 0;; iter++) {
    const WorkTile work = scheduler.publish_next(p, shared, iter);
    if (work.blocks == 0) return;
    KeyLoader keys;
    keys.start(p, work);
    ROLLED for (const u32 end = item + work.blocks; item != end; item++) keys.load_next(p, shared, item, false);
  }
}

extern "C" __global__ __launch_bounds__(4 * WARPGROUP, 1) void mla(const __grid_constant__ Params p) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];

  if (threadIdx.x == 0) shared.init();
  if (threadIdx.x == WARP) KeyLoader::prefetch(p);
  __syncthreads();
  Scheduler::start_kernel(p);

  const int warpgroup = uniform(threadIdx.x / WARPGROUP);
  if (warpgroup == 0) {
    setmaxnreg_dec<PRODUCER_REGISTERS>();
    run_producer(p, shared);
  } else if (warpgroup == 1) {
    setmaxnreg_dec<QK_REGISTERS>();
    run_qk_warpgroup(p, shared);
  } else {
    setmaxnreg_inc<PV_REGISTERS>();
    run_pv_warpgroups(p, shared);
  }
}
