// Tiles run in waves, one to each thread block. If the last wave would leave many of those idle, its tiles' keys are
// cut into pieces. All its tiles are cut alike, so that their pieces still share keys in L2.
#pragma once
#include "sm90/prefill/partial_tile.cuh"

// For each of the last wave's tiles, if they have this many blocks of keys.
DEVICE int pieces_for(const Params& p, u32 last_wave, int blocks) {
  if (last_wave == 0 || blocks <= MOST_UNCUT_BLOCKS) return 1;
  if (2 * last_wave <= gridDim.x) {
    // Beyond this root, merging more pieces takes longer than they save. Nor does it pay to shorten only some of them.
    const int most = min(gridDim.x / last_wave, int(4 * sqrtf(blocks)));
    return ceil_div(blocks, ceil_div(blocks, most));
  }
  // One more piece than waves, which saves the time of one piece.
  const int waves = (gridDim.x - 1) / (gridDim.x - last_wave), pieces = waves + 1;
  return pieces * last_wave <= p.places && blocks >= pieces * waves * BLOCKS_A_WAVE ? pieces : 1;
}

// The costs are the keys of the shortest and the longest tile. The order ends with the shortest.
DEVICE Cuts plan_cuts(const Params& p, int tiles, int cheapest, int dearest) {
  if (!p.places) return {tiles};
  const int last_wave = tiles % gridDim.x;
  const int pieces = pieces_for(p, last_wave, ceil_div(tiles > gridDim.x ? cheapest : dearest, BLOCK_KEYS));
  // In the arms of a `?:`, NVRTC 13.0 would leave the omitted members undefined.
  if (pieces == 1) return {tiles};
  return {tiles - last_wave, last_wave * pieces, pieces};
}

// Narrows a tile to the piece that a claim stands for.
DEVICE void cut(const Params& p, Cuts& cuts, Tile& tile, int claim) {
  const u32 place = claim - cuts.whole, piece = place % cuts.pieces;
  const int first = tile.blocks * piece / cuts.pieces, end = tile.blocks * (piece + 1) / cuts.pieces;
  tile.keys = {tile.keys.begin + first * BLOCK_KEYS, min(tile.keys.begin + end * BLOCK_KEYS, tile.keys.end)};
  tile.blocks = max(end - first, 1);
  if (first == end) tile.request.k_length = 0;  // or its rows would see the block that every tile has
  tile.place = place;
  place_of(p, place).tile = tile;
  cuts.made_here++;
}
