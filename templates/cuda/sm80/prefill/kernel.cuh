// Attention for many queries a request, on mma.sync. See docs/design/sm80.md.
//
// The kernel is persistent. Its warps all load and all multiply, each with rows of its own, and the first also finds
// the tiles.
#pragma once
#include "common/tiles/merge.cuh"
#include "sm80/prefill/mainloop.cuh"

DEVICE bool schedules() { return uniform(threadIdx.x / WARP) == 0; }

// ptxas would wait for the result of an atomic addition at once, to share it among the lanes.
DEVICE int claim_early(const Params& p) { return threadIdx.x == 0 ? draw_ticket(p.counters, MAX_INT) : 0; }

// Between tiles the order waits in shared memory, as the main loop needs every register.
DEVICE void start_order(const Params& p, Shared& shared) {
  const TileOrder order(p, gridDim.x);
  if (lane() == 0) shared.order = order, shared.tail = split_tail(p, order.total, order.min_cost, order.max_cost);
  __syncwarp();
}

DEVICE void find_tile(const Params& p, Shared& shared, int claim) {
  TileOrder order = shared.order;
  order.read_requests(p);
  take_claim(p, order, shared.tail, uniform_from(claim, 0), shared.tile);
  if (lane() == 0) shared.order = order, shared.source = source_of(p, shared.tile);
  __syncwarp();
}

extern "C" __global__ __launch_bounds__(THREADS, CTAS_PER_SM) void prefill(const __grid_constant__ Params p) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  int claim = claim_early(p);
  if (schedules()) start_order(p, shared);
  ROLLED while (true) {
    if (schedules()) find_tile(p, shared, claim);
    __syncthreads();
    if (!uniform(shared.tile.blocks)) break;
    WarpAttention attention(p, shared, shared.tile);
    attention.run();
    claim = claim_early(p);  // it returns during the stores
    attention.store();
    __syncthreads();
  }
  if constexpr (CAN_SPLIT) merge_splits(p, shared.tail, threadIdx.x);
}
