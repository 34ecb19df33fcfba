// Attention for many queries a request, on mma.sync. See docs/design/sm80.md.
//
// The kernel is persistent. Its warps all load and all multiply, each with rows of its own, and the first also finds
// the tiles.
#pragma once
#include "common/tiles/merge.cuh"
#include "sm80/prefill/mainloop.cuh"

DEVICE bool schedules() { return uniform(threadIdx.x / WARP) == 0; }

// With no splits to wait for, a CTA need not be running to hold a tile. So its first is the one that evens out its SM:
// CTAs fill the SMs in turn, and the order of tiles is from long to short.
DEVICE int own_tile(const Params& p) {
  return blockIdx.x < p.sms ? min(p.sms, gridDim.x) - 1 - blockIdx.x : blockIdx.x;
}

// Between tiles the order waits in shared memory, as the main loop needs every register.
DEVICE void find_tile(const Params& p, Shared& shared, int claim) {
  TileOrder order = shared.order.resumed(p);
  take_claim(p, order, shared.splitting, uniform_from(claim, 0), shared.tile);
  if (const Tile& tile = shared.tile; lane() == 0 && tile.blocks) {
    shared.order = order, shared.source = source_of(p, tile);
    shared.scale = p.scale * qk_descale(p, tile.request_index, tile.kv_head);
  }
  __syncwarp();
}

extern "C" __global__ __launch_bounds__(THREADS, CTAS_PER_SM) void prefill(const __grid_constant__ Params p) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  const int first_drawn = p.max_splits ? 0 : gridDim.x;
  int claim = p.max_splits ? claim_early(p) : own_tile(p) - first_drawn;
  if (schedules()) start_order(p, shared.order, shared.splitting);
  ROLLED while (true) {
    if (schedules()) find_tile(p, shared, claim + first_drawn);
    __syncthreads();
    if (!uniform(shared.tile.blocks)) break;
    WarpAttention attention(p, shared, shared.tile);
    attention.run();
    claim = claim_early(p);  // it returns during the stores
    attention.store();
    __syncthreads();
  }
  if constexpr (CAN_SPLIT) merge_splits(p, shared.splitting, threadIdx.x);
}
