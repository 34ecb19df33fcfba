// CTAs claim their work from a counter in global memory. A claim stands for a tile, or for one of its splits.
#pragma once
#include "common/tiles/split_kv.cuh"
#include "ptx/atomics.cuh"

// A whole warp leaves a new order and its splits in shared memory.
DEVICE void start_order(const Params& p, TileOrder& kept_order, Splitting& kept_splitting) {
  TileOrder order(p, cluster_count());
  const Splitting splitting = choose_splits(p, order);
  if (lane() == 0) kept_order = order, kept_splitting = splitting;
  __syncwarp();
}

DEVICE int claim_tile(const Params& p) { return lane() == 0 ? atomicAdd(p.counters, 1) : 0; }

// For the CTA's first thread, which has other work meanwhile. ptxas would wait for an atomic addition at once.
DEVICE int claim_early(const Params& p) { return threadIdx.x == 0 ? draw_ticket(p.counters, MAX_INT) : 0; }

// Each cluster makes one claim in vain. The last of all clears the counter for the next launch.
DEVICE void end_claims(const Params& p, int claim, int claims) {
  if (claim == claims + cluster_count() - 1) *p.counters = 0;
}

// The rest are for a whole warp to call.
//
// Narrows a tile to one of its splits, and leaves in scratch what the merge must know of it.
DEVICE void narrow(const Params& p, Splitting& splitting, Tile& tile, u32 split_id, u32 split, u32 splits) {
  PartialTile& partial = partial_tile(p, split_id);
  if (lane() == 0) {
    const u32 each = tile.blocks / splits, longer = tile.blocks - each * splits;
    const int first = each * split + min(split, longer), end = first + each + (split < longer);
    tile.keys = {tile.keys.begin + first * BLOCK_KEYS, min(tile.keys.begin + end * BLOCK_KEYS, tile.keys.end)};
    tile.blocks = max(end - first, 1);
    if (first == end) tile.request.k_length = 0;  // or its rows would see the block that every tile has
    tile.split_id = split_id;
    partial.split = split, partial.splits = splits;
    partial.claimed_before = splitting.last_claimed;
    splitting.claimed_here++, splitting.last_claimed = split_id;
  }
  __syncwarp();
  // One lane has too few registers to copy it.
  if (lane() < sizeof(Tile) / 4) reinterpret_cast<int*>(&partial.tile)[lane()] = reinterpret_cast<int*>(&tile)[lane()];
  __syncwarp();
}

// The splits of long tiles are counted by request, then by pack of heads, and then from the longest tile down.
DEVICE void find_long_split(const Params& p, Splitting& splitting, int split_id, Tile& slot) {
  int index = 0, before = 0;
  ROLLED for (u32 ended = ALL_LANES; ended == ALL_LANES; index += __popc(ended)) {
    const LongTiles longs(RequestTiles(p, Request::read(p, index + lane())), splitting.max_whole_cost);
    const int through = before + prefix_sum(longs.count * longs.splits * p.head_packs);
    ended = __ballot_sync(ALL_LANES, through <= split_id);
    before = warp_max(through <= split_id ? through : before);
  }
  const Request request = Request::read(p, index);
  const RequestTiles tiles(p, request);
  const LongTiles longs(tiles, splitting.max_whole_cost);
  const u32 rank = split_id - before, tile = small_quotient(rank, longs.splits), splits = uniform(longs.splits);
  const int split = uniform(rank - tile * splits), head_pack = uniform(small_quotient(tile, longs.count));
  const int first_token = tiles.first_token(tiles.count - 1 - (tile - head_pack * longs.count));
  if (lane() == 0) slot = describe_tile(p, request, index, head_pack, first_token);
  narrow(p, splitting, slot, split_id, split, splits);
}

DEVICE void find_in_order(const Params& p, TileOrder& order, Splitting& splitting, int claim, Tile& slot) {
  order.find(p, uniform(splitting.tile_of(claim)), [&](const Tile& tile) { slot = tile; });
  if (CAN_SPLIT && uniform(splitting.is_in_tail(claim))) {
    const int split_id = claim - splitting.tail_start, splits = splitting.tail_splits;
    narrow(p, splitting, slot, split_id, split_id - small_quotient(split_id, splits) * splits, splits);
  }
}

// A claim in vain gives a tile with no blocks.
DEVICE void take_claim(const Params& p, TileOrder& order, Splitting& splitting, int claim, Tile& slot) {
  if (CAN_SPLIT && uniform(splitting.is_long(claim))) {
    find_long_split(p, splitting, claim, slot);
  } else if (const int claims = uniform(splitting.claims()); claim < claims) {
    find_in_order(p, order, splitting, claim, slot);
  } else if (lane() == 0) {
    slot.blocks = 0;
    if (cluster_rank() == 0) end_claims(p, claim, claims);
  }
  __syncwarp();
}
