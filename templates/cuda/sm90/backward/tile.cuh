// A tile is the backward kernel's unit of work: TILE_KEYS keys of one KV head, against all the queries that see them.
// It takes a step for each block of those queries and each query head.
#pragma once
#include "common/request.cuh"
#include "ptx/math.cuh"
#include "ptx/warp.cuh"

constexpr int CONSUMERS = 2;
constexpr int GROUP_KEYS = 64, KEY_GROUPS = TILE_KEYS / GROUP_KEYS;  // a group is the rows of one wgmma

// Wide heads leave a consumer no registers for both dK and dV. Their tile is one group, with a consumer for each.
constexpr bool SPLITS_ROLES = KEY_GROUPS == 1;

DEVICE float2 unpack(u32 pair) { return Q_TYPE == Type::bf16 ? unpack_bf16(pair) : unpack_f16(pair); }

DEVICE bool contains(Range range, int x) { return x >= range.begin && x < range.end; }
DEVICE Range uniform(Range range) { return {uniform(range.begin), uniform(range.end)}; }

// The inverse of Request::visible_keys. Neither end ever falls as `key` rises, and both may lie outside the request.
DEVICE Range queries_that_see(const Params& p, const Request& request, int key) {
  Range positions{key - p.window_right, key + p.window_left + 1};
  if (p.chunk) {
    const int chunk_start = Divisor{u64(p.by_chunk)}.quotient(key) * p.chunk;
    positions = {max(positions.begin, chunk_start), min(positions.end, chunk_start + p.chunk)};
  }
  const int first_position = request.k_length - request.q_length;
  return {positions.begin - first_position, positions.end - first_position};
}

// The blocks in which any query sees any of these keys that the request has. If there are none, that is {0, 0}.
DEVICE Range blocks_that_see(const Params& p, const Request& request, Range keys) {
  const int last_key = min(keys.end, request.k_length) - 1;
  if (last_key < keys.begin) return {0, 0};
  const int begin = max(queries_that_see(p, request, keys.begin).begin, 0);
  const int end = min(queries_that_see(p, request, last_key).end, request.q_length);
  if (begin >= end) return {0, 0};
  return {begin / BLOCK_QUERIES, ceil_div(end, BLOCK_QUERIES)};
}

struct alignas(16) Tile {
  Request request;
  int request_index;
  int index;          // among the request's tiles; negative where the work has ended
  int kv_head, part;  // a part is p.tile_heads of the query heads
  Range blocks;
  int fresh_blocks;  // from this one on, no tile with earlier keys visits a block
  int first_block;   // the number that the request's first block has in scratch

  DEVICE Range keys(int group) const {
    const int begin = index * TILE_KEYS + group * GROUP_KEYS;
    return {begin, begin + GROUP_KEYS};
  }
};
static_assert(sizeof(Tile) == TILE_BYTES, "the host sizes the list of tiles");

// Whether a part is all the query heads of its KV head, so that a tile's dK and dV are final.
DEVICE bool has_whole_groups(const Params& p) { return p.tile_heads == p.group_size; }

// Blocks go from last to first. So all tiles of a causal request start at the same block, and share what L2 holds.
template <class Step> DEVICE void for_each_step(const Params& p, Range blocks, int part, Step step) {
  ROLLED for (int block = blocks.end - 1; block >= blocks.begin; block--) {
    ROLLED for (int head = part * p.tile_heads; head < (part + 1) * p.tile_heads; head++) step(block, head);
  }
}
