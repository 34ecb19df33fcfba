// MLA for a few rows a request, as with DeepSeek's heads on one of eight GPUs. See docs/design/narrow.md.
#pragma once
#include "sm90/narrow/merge.cuh"
#include "sm90/narrow/producer.cuh"
#include "sm90/narrow/pv_warps.cuh"
#include "sm90/narrow/qk_warpgroup.cuh"

// With `p.stream_k` the grid is (KV heads, work ranges), and otherwise (KV heads, 1, requests).
extern "C" __global__ __launch_bounds__(THREADS, 1) void mla(const __grid_constant__ Params p) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];

  if (threadIdx.x == WARPGROUP) shared.init();
  fetch_parameters(p);
  __syncthreads();
  pdl_wait();

  SplitMerge merge(p, shared.partial);
  const int warpgroup = uniform(threadIdx.x / WARPGROUP);
  if (__builtin_expect(warpgroup < 1, 1)) {  // a jump to cold code would hold up the first load
    Producer(p, shared).run();
  } else if (warpgroup == 1) {
    run_qk_warpgroup(p, shared);
  } else {
    run_pv_warp(p, shared);
  }
  pdl_launch_dependents();  // any sooner, the next kernel's weights would delay this one's first loads
  if (p.stream_k) merge.run();
}
