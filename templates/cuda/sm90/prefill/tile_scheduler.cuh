// The warp that claims tiles, and publishes them to the others.
#pragma once
#include "common/tiles/block_iterator.cuh"
#include "common/tiles/claims.cuh"
#include "sm90/prefill/shared.cuh"

// One lane finds the tile, but it takes all of them to count the blocks that a block mask leaves it.
template <class AnyParams> DEVICE void count_blocks(const AnyParams& p, Tile& draft) {
  if constexpr (BLOCK_MASK) {
    const int blocks = BlockIterator<AnyParams>(p, draft, draft.keys.begin).count();
    if (lane() == 0) draft.blocks = max(blocks, 1);
  }
}

// Even the first tile is claimed: beside the decode kernel, some CTAs start only when that has finished.
DEVICE void schedule_tiles(const Params& p, Shared& shared, int claim) {
  u32 iter = 0;
  const auto publish = [&] {
    if (lane() == 0) shared.tiles.publish(iter);
    shared.tiles.wait_for_request(iter);
    iter = uniform(iter + 1);  // or it takes a register that this warp lacks
  };
  // A loop of their own leaves them the order's registers.
  claim = uniform(claim);
  for (; CAN_SPLIT && uniform(shared.splitting.is_long(claim)); claim = uniform(claim_tile(p))) {
    find_long_split(p, shared.splitting, claim, shared.tiles.draft(iter));
    publish();
  }
  TileOrder order = shared.order.resumed(p);
  const auto claims = [&] { return uniform(shared.splitting.claims()); };
  for (; (claim = uniform(claim)) < claims(); claim = claim_tile(p)) {
    Tile& draft = shared.tiles.draft(iter);
    find_in_order(p, order, shared.splitting, claim, draft);
    count_blocks(p, draft);
    publish();
  }
  const int all = claims();
  if (lane() != 0) return;
  shared.tiles.draft(iter) = {};
  shared.tiles.publish(iter);
  end_claims(p, claim, all);
}
