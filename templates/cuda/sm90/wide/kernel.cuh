// Attention whose output is too wide for one warpgroup: multi-head latent attention (MLA), sparse attention, and heads
// beyond 256. See docs/design/wide.md.
#pragma once
#include "sm90/wide/pv_warpgroup.cuh"
#include "sm90/wide/qk_warpgroup.cuh"

DEVICE void attend(const Params& p) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];

  if (threadIdx.x == 0) shared.init();
  if (threadIdx.x == WARP) KeyLoader::prefetch(p);
  if constexpr (CLUSTER_CTAS > 1) sync_cluster();
  else __syncthreads();
  Scheduler::start_kernel(p);

  if (uniform(threadIdx.x / WARPGROUP) == 0) run_pv_warpgroup(p, shared);
  else run_qk_warpgroup(p, shared);
  if constexpr (CLUSTER_CTAS > 1) sync_cluster();
  Scheduler::end_kernel(p, shared.scheduler);
}
