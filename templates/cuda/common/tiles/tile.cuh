// The unit of work of the persistent kernels. A tile goes to one cluster, which in the prefill kernel is one CTA.
#pragma once
#include "common/request.cuh"
#include "ptx/cluster.cuh"
#include "ptx/warp.cuh"

// Packed GQA: a row is token x PACKED_HEADS + head, so the heads of a pack share each block. Rows come in groups, which
// on Hopper are a warpgroup's and otherwise the whole tile. Those after a group's last whole token are spare.
constexpr int GROUP_TOKENS = GROUP_ROWS / PACKED_HEADS, TILE_TOKENS = TILE_ROWS / GROUP_ROWS * GROUP_TOKENS;
constexpr int SPARE_ROWS = GROUP_ROWS % PACKED_HEADS;

// Whether blocks start near the window's edge, at a multiple of ANCHOR_KEYS. Otherwise it is one of BLOCK_KEYS.
constexpr bool ANCHORS_BLOCKS = ANCHOR_KEYS > 0;

// Exact for dividends below 2^21. The first tile waits for a chain of divisions, and this takes a third of the time.
DEVICE int small_quotient(int dividend, int divisor) { return __fdividef(dividend + 0.5f, divisor); }

DEVICE bool is_spare(u32 row) { return SPARE_ROWS > 0 && row % GROUP_ROWS >= GROUP_ROWS - SPARE_ROWS; }

// Some queries of one request, with all the keys that they see, or with one split of those.
struct alignas(16) Tile {
  Request request;
  int request_index;
  int head;         // the first of its query heads
  int first_token;  // may be negative, if the tile has warpgroups with nothing to do
  int blocks;       // at least 1; 0 says that there are no more tiles
  Range keys;       // blocks are counted from `keys.begin`, which may lie before the window
  int kv_head, cache_row;
  int split_id;  // the index of its partial tile in scratch, or -1 if it is whole

  int anchored_end;  // the token at which the next tile starts

  DEVICE int end_token() const { return ANCHORS_BLOCKS ? anchored_end : request.q_length; }
  DEVICE bool is_split() const { return CAN_SPLIT && split_id >= 0; }
  DEVICE int token_in(u32 row) const { return first_token_of(row / GROUP_ROWS) + row % GROUP_ROWS / PACKED_HEADS; }
  DEVICE int head_in(u32 row) const { return head + row % GROUP_ROWS % PACKED_HEADS; }
  DEVICE int rows_before(int token) const {
    const u32 tokens = clamp(token - first_token, 0, TILE_TOKENS);
    return tokens / GROUP_TOKENS * GROUP_ROWS + tokens % GROUP_TOKENS * PACKED_HEADS;
  }
  DEVICE int first_token_of(int consumer) const { return first_token + consumer * GROUP_TOKENS; }
  DEVICE bool has_work_for(int consumer) const {
    return BLOCK_MASK || ANCHORS_BLOCKS ? u32(first_token_of(consumer)) < end_token() : first_token_of(consumer) >= 0;
  }
};

// Which tiles have their keys split: see split_kv.cuh. The scheduler's claims stand for the splits of long tiles and
// then for whole ones, or else for whole waves, the splits of the tail, and any short tiles that follow it.
struct Splitting {
  int whole_tiles, splits;
  int tail_splits;                 // of each tile in the tail, or 0 if it is the long tiles that are split
  int tail_start;                  // its first claim, and its first tile
  int max_whole_cost;              // of a tile that is not long
  int claimed_here, last_claimed;  // of the splits that this CTA has claimed

  DEVICE int claims() const { return whole_tiles + splits; }
  DEVICE bool is_long(int claim) const { return CAN_SPLIT && !tail_splits && claim < splits; }
  DEVICE bool is_in_tail(int claim) const { return CAN_SPLIT && tail_splits && u32(claim - tail_start) < splits; }

  // Its place in the order, unless it is long.
  DEVICE int tile_of(int claim) const {
    if (!CAN_SPLIT) return claim;
    if (!tail_splits) return claim - splits;
    const int splits_before = clamp(claim - tail_start, 0, splits);
    return claim - splits_before + small_quotient(splits_before, tail_splits);
  }
};
