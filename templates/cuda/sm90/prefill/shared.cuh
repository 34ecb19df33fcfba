// The prefill kernel's tiles, and the shared memory through which its warps talk.
#pragma once
#include "common/request.cuh"
#include "ptx/wgmma.cuh"
#include "sm90/prefill/kv_pipeline.cuh"

// Packed GQA: a row of a tile is token x PACKED_HEADS + head, so the heads of a pack share each block.
static_assert(WGMMA_ROWS % PACKED_HEADS == 0, "a warpgroup's rows must hold whole tokens");
constexpr int GROUP_TOKENS = WGMMA_ROWS / PACKED_HEADS, TILE_TOKENS = CONSUMERS * GROUP_TOKENS;
constexpr int TILE_ROWS = CONSUMERS * WGMMA_ROWS;

// Keys are multiplied in the type of Q, and values in that of P.
constexpr int KEY_BYTES = HEAD_DIM * bytes_of(Q_TYPE);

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

// The tiles that the scheduler publishes. Nothing frees a slot: the scheduler is never more than one tile ahead of the
// keys' producer, that STAGES + 2 ahead of the consumers, and those QUERY_STAGES ahead of the last reader. `iter`
// counts a CTA's tiles.
class TileQueue {
 public:
  DEVICE void init() {
    UNROLL for (int i = 0; i < SLOTS; i++) published_[i].init(1);
    requested_.init(1);
  }

  DEVICE Tile& draft(u32 iter) { return tiles_[iter % SLOTS]; }
  DEVICE void publish(u32 iter) { published_[iter % SLOTS].arrive(); }

  DEVICE const Tile& wait(u32 iter) {
    published_[iter % SLOTS].wait(iter / SLOTS % 2);
    return peek(iter);
  }
  DEVICE const Tile& peek(u32 iter) const { return tiles_[iter % SLOTS]; }

  DEVICE void request_next() { requested_.arrive(); }
  DEVICE void wait_for_request(u32 iter) { requested_.wait(iter % 2); }

 private:
  static constexpr int SLOTS = 16;
  static_assert(4 + STAGES + QUERY_STAGES <= SLOTS, "a tile would be overwritten while it is in use");

  Tile tiles_[SLOTS];
  Barrier published_[SLOTS], requested_;
};

// A warpgroup's output is staged where its queries were.
using QueryBuffer = SmemTile<WGMMA_ROWS, larger(KEY_BYTES, 2 * HEAD_DIM_V)>;
using Keys = KvPipeline<Q_TYPE, HEAD_DIM>;
using Values = KvPipeline<P_TYPE, HEAD_DIM_V>;

struct Shared {
  QueryBuffer queries[CONSUMERS][QUERY_STAGES];
  Keys::Buffers keys;
  Values::Buffers values;

  TileQueue tiles;
  Pipeline<QUERY_STAGES> query_pipes[CONSUMERS];  // a stage is released once the output stands in it
  Keys::Pipe key_pipe;
  Values::Pipe value_pipe;
  Tail tail;  // the merge reads it, and the scheduler has no registers for it

  DEVICE void init() {
    tiles.init();
    UNROLL for (int i = 0; i < CONSUMERS; i++) query_pipes[i].init(1, WARPGROUP / WARP);
    key_pipe.init();
    value_pipe.init();
    fence_barrier_init();
  }
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the recipe asks for too little shared memory");
