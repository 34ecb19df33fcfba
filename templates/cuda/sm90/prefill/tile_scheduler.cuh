// The warp that claims tiles, and publishes them to the others.
#pragma once
#include "common/tiles/block_iterator.cuh"
#include "common/tiles/order.cuh"
#include "sm90/prefill/shared.cuh"

// One lane finds the tile, but it takes all of them to count the blocks that a block mask leaves it.
template <class AnyParams> DEVICE void draft_tile(const AnyParams& p, TileOrder& order, int index, Tile& draft) {
  order.find(p, index, [&](const Tile& tile) { draft = tile; });
  if constexpr (BLOCK_MASK) {
    const int blocks = BlockIterator<AnyParams>(p, draft, draft.keys.begin).count();
    if (lane() == 0) draft.blocks = max(blocks, 1);
  }
}

// A claim stands for a tile, or for one of its splits.
DEVICE void schedule_tiles(const Params& p, Shared& shared) {
  // Even the first tile is claimed: beside the decode kernel, some CTAs start only when that has finished.
  int claim = claim_tile(p);
  TileOrder order(p, gridDim.x);
  int claims = order.total;
  if constexpr (CAN_SPLIT) {
    const Tail tail = split_tail(p, order.total, order.min_cost, order.max_cost);
    claims = uniform(tail.whole_tiles + tail.splits);
    if (lane() == 0) shared.tail = tail;
    __syncwarp();
  }
  u32 iter = 0;
  for (; (claim = uniform(claim)) < claims; claim = claim_tile(p)) {
    Tile& draft = shared.tiles.draft(iter);
    draft_tile(p, order, uniform(shared.tail.tile_of(claim)), draft);
    if (lane() == 0) {
      if (shared.tail.is_split(claim)) narrow_to_split(p, shared.tail, draft, claim);
      shared.tiles.publish(iter);
    }
    shared.tiles.wait_for_request(iter);
    iter = uniform(iter + 1);  // or it takes a register that this warp lacks
  }
  if (lane() != 0) return;
  shared.tiles.draft(iter) = {};
  shared.tiles.publish(iter);
  end_claims(p, claim, claims);
}
