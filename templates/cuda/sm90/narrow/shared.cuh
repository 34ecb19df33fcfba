// The narrow kernel's shared memory.
//
// One pipeline carries everything. A split takes one item for its queries, and then one for each block of keys.
#pragma once
#include "common/q_tile.cuh"
#include "common/smem_tile.cuh"
#include "sm90/pipeline.cuh"
#include "sm90/warpgroups.cuh"

constexpr int PV_WARPS = 2 * WARPS_PER_GROUP, WARPS = 2 * WARPS_PER_GROUP + PV_WARPS, THREADS = WARPS * WARP;
constexpr int PADDED_KEYS = BLOCK_KEYS + 8;  // spreads rows over the banks
static_assert(TILE_ROWS == 16, "the rows of one mma");
static_assert(TILE_ROWS <= BLOCK_KEYS && 2 * HEAD_DIM <= SWIZZLE_BYTES, "queries and keys share one layout");

// Rows of queries or keys.
struct Block {
  SmemTile<BLOCK_KEYS, 2 * HEAD_DIM_V> nope;
  SmemTile<BLOCK_KEYS, 2 * HEAD_DIM> rope;
};

// What the softmax makes of a block.
struct alignas(16) Probs {
  uint2 rows[TILE_ROWS][PADDED_KEYS / 4];
  float rescale[TILE_ROWS];
  float2 max_and_sum[TILE_ROWS];  // only in a split's last block
};

// The splits whose rows go to scratch: at most one of a request that began earlier, and one of a request that goes on.
struct PartialSplits {
  Split splits[2];
  int count;
  int share[2], shares[2];  // of their merge
};

struct Shared {
  Block blocks[STAGES];
  alignas(16) float scores[2][WARPS_PER_GROUP][TILE_ROWS][PADDED_KEYS];  // each warp's part, for even and odd items
  Probs probs[STAGES];
  Split splits[STAGES];  // beside their queries. One of no rows says that there is no more work.
  PartialSplits partial;
  int partition[WARPS_PER_GROUP][WARP];
  Pipeline<STAGES> pipe;
  Barrier probs_ready[STAGES];

  DEVICE void init() {
    pipe.init(WARPS_PER_GROUP, PV_WARPS);
    UNROLL for (Barrier& barrier : probs_ready) barrier.init(WARPS_PER_GROUP);
    partial.count = 0;
  }

  DEVICE bool wait_for_split(u32 item) {
    pipe.wait_full(item);
    return uniform(splits[item % STAGES].rows.end) > 0;
  }

  // Also of an item of queries, once they have been read.
  DEVICE void publish(u32 item) {
    __syncwarp();
    probs_ready[item % STAGES].arrive_if(lane() == 0);
  }
  DEVICE void wait_for_probs(u32 item) { probs_ready[item % STAGES].wait(item / STAGES % 2); }

  DEVICE void release(u32 item) {
    __syncwarp();
    pipe.empty(item).arrive_if(lane() == 0);
  }
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the recipe asks for too little shared memory");

// Of an accumulator, whose rows all warps have alike.
DEVICE int row_of_lane(int half) { return 8 * half + lane() / 4; }
