// Tiles run in waves, one to each CTA. If the last wave, the tail, would leave many CTAs idle, its tiles' keys are
// split. All its tiles are split alike, so that their splits still share keys in L2.
#pragma once
#include "common/tiles/partial_tile.cuh"

// For each of the tail's tiles, if they have this many blocks of keys.
DEVICE int splits_for(const Params& p, u32 tail_tiles, int blocks) {
  if (tail_tiles == 0 || blocks <= MAX_UNSPLIT_BLOCKS) return 1;
  if (2 * tail_tiles <= cluster_count()) {
    // Beyond this root, merging more splits takes longer than they save. Nor does it pay to shorten only some of them.
    const int limit = min(cluster_count() / tail_tiles, int(4 * sqrtf(blocks)));
    return ceil_div(blocks, ceil_div(blocks, limit));
  }
  // One more split than waves, which saves the time of one split.
  const int waves = (cluster_count() - 1) / (cluster_count() - tail_tiles), splits = waves + 1;
  return splits * tail_tiles <= p.max_splits && blocks >= splits * waves * WAVE_OVERHEAD_BLOCKS ? splits : 1;
}

// The costs are the keys of the shortest and the longest tile. The order ends with the shortest.
DEVICE Tail split_tail(const Params& p, int tiles, int min_cost, int max_cost) {
  if (!p.max_splits) return {tiles};
  const int tail_tiles = tiles % cluster_count();
  const int splits_per_tile =
      splits_for(p, tail_tiles, ceil_div(tiles > cluster_count() ? min_cost : max_cost, BLOCK_KEYS));
  // In the arms of a `?:`, NVRTC 13.0 would leave the omitted members undefined.
  if (splits_per_tile == 1) return {tiles};
  return {tiles - tail_tiles, tail_tiles * splits_per_tile, splits_per_tile};
}

// Narrows a tile to the split that a claim stands for.
DEVICE void narrow_to_split(const Params& p, Tail& tail, Tile& tile, int claim) {
  const u32 split_id = claim - tail.whole_tiles, split = split_id % tail.splits_per_tile;
  const int first = tile.blocks * split / tail.splits_per_tile, end = tile.blocks * (split + 1) / tail.splits_per_tile;
  tile.keys = {tile.keys.begin + first * BLOCK_KEYS, min(tile.keys.begin + end * BLOCK_KEYS, tile.keys.end)};
  tile.blocks = max(end - first, 1);
  if (first == end) tile.request.k_length = 0;  // or its rows would see the block that every tile has
  tile.split_id = split_id;
  partial_tile(p, split_id).tile = tile;
  tail.claimed_here++;
}
