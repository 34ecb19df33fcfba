// Loads the packed keys that a token's indices name, each by one bulk copy. cp.async would take several times as long
// to issue, and would stall the consumers' reads of shared memory meanwhile.
#pragma once
#include "sm90/keys/index_walk.cuh"
#include "sm90/swapped/shared.cuh"

class KeyLoader {
 public:
  DEVICE static void prefetch(const Params&) {}

  DEVICE void start(const Params& p, const WorkTile& work) { walk_.start(p, work); }

  DEVICE void load_next(const Params& p, Shared& shared, u32 item, bool) {
    const ListedKey key = walk_.advance(p);
    const u32 existing = key.of_warp().bits;
    shared.pipe.wait_empty(item);
    const Block& to = shared.block(item);
    if (existing != 0xffff) clear(to, existing ^ 0xffff);
    shared.existing(item)[threadIdx.x / WARP] = existing;
    __syncwarp();
    Barrier& full = shared.pipe.full(item);
    full.arrive_and_expect_if(lane() == 0, __popc(existing) * Block::ROW_BYTES);
    if (key.exists && lane() < RowGather::ROWS)
      bulk_load(to.start_of(RowGather::row()), key.address, Block::ROW_BYTES, full);
    __syncwarp();
  }

 private:
  // Whatever lay there may be NaN, which no probability of 0 cancels.
  DEVICE static void clear(const Block& block, u32 rows) {
    ROLLED for (; rows; rows &= rows - 1) {
      const u32 chunk = block.start_of(RowGather::first_row() + __ffs(rows) - 1) + lane() * 16;
      store_chunk(chunk, {});
      if ((WARP + lane()) * 16 < Block::ROW_BYTES) store_chunk(chunk + WARP * 16, {});
    }
    fence_proxy_async();
  }

  IndexWalk walk_;
};
