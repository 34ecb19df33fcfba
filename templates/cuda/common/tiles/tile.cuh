// The unit of work of the persistent kernels. A tile goes to one cluster, which in the prefill kernel is one CTA.
#pragma once
#include "common/request.cuh"
#include "ptx/cluster.cuh"
#include "ptx/warp.cuh"

// Packed GQA: a row of a tile is token x PACKED_HEADS + head, so the heads of a pack share each block.
// A tile starts at a multiple of GROUP_TOKENS, which on Hopper are one warpgroup's.
constexpr int TILE_TOKENS = TILE_ROWS / PACKED_HEADS;

// The rows that are left after a tile's last whole token.
DEVICE bool is_spare(int row) { return TILE_ROWS % PACKED_HEADS > 0 && row >= TILE_TOKENS * PACKED_HEADS; }

// Some queries of one request, with all the keys that they see, or with one split of those.
struct alignas(16) Tile {
  Request request;
  int request_index;
  int head;         // the first of its query heads
  int first_token;  // may be negative, if the tile has warpgroups with nothing to do
  int blocks;       // at least 1; 0 says that there are no more tiles
  Range keys;       // blocks are counted from `keys.begin`
  int kv_head, cache_row;
  int split_id;  // the index of its partial tile in scratch, or -1 if it is whole

  DEVICE bool is_split() const { return CAN_SPLIT && split_id >= 0; }
  DEVICE int first_token_of(int consumer) const { return first_token + consumer * GROUP_TOKENS; }
  DEVICE bool has_work_for(int consumer) const {
    return BLOCK_MASK ? first_token_of(consumer) < request.q_length : first_token_of(consumer) >= 0;
  }
};

// The scheduler's claims stand for the tiles that stay whole, and then for the splits of the last wave's tiles. See
// split_kv.cuh.
struct Tail {
  int whole_tiles, splits, splits_per_tile;
  int claimed_here;  // the splits that this CTA has claimed

  DEVICE bool is_split(int claim) const { return CAN_SPLIT && claim >= whole_tiles; }
  DEVICE int tile_of(int claim) const {
    return is_split(claim) ? whole_tiles + u32(claim - whole_tiles) / splits_per_tile : claim;
  }
};
