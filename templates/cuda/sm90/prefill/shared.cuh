// The prefill kernel's unit of work, and the shared memory through which its warps talk.
#pragma once
#include "common/request.cuh"
#include "ptx/wgmma.cuh"
#include "sm90/prefill/kv_pipeline.cuh"

// A row of a tile is token x PACKED_HEADS + head, so query heads that share a KV head share its blocks too.
static_assert(WGMMA_ROWS % PACKED_HEADS == 0, "a warpgroup's rows must hold whole tokens");
constexpr int GROUP_TOKENS = WGMMA_ROWS / PACKED_HEADS, TILE_TOKENS = CONSUMERS * GROUP_TOKENS;
constexpr int TILE_ROWS = CONSUMERS * WGMMA_ROWS;

// Keys are multiplied in the queries' type, and values in that of the weights.
constexpr int KEY_BYTES = HEAD_DIM * bytes_of(ELEMENT);

// Some queries of one request, with all the keys that they see, or with one piece of those.
struct alignas(16) Tile {
  Request request;
  int request_index;
  int head;         // the first of its query heads
  int first_token;  // may be negative, if the tile has warpgroups with nothing to do
  int blocks;       // at least 1; 0 says that there are no more tiles
  Range keys;       // blocks are counted from `keys.begin`
  int kv_head, cache_row;
  int place;  // in scratch if it is a piece, or else -1

  DEVICE bool is_piece() const { return CAN_CUT && place >= 0; }
  DEVICE int first_token_of(int consumer) const { return first_token + consumer * GROUP_TOKENS; }
  DEVICE bool has_work_for(int consumer) const {
    return BLOCK_MASK ? first_token_of(consumer) < request.q_length : first_token_of(consumer) >= 0;
  }
};

// The scheduler's claims stand for the tiles that stay whole, and then for the places in scratch that the others'
// pieces have. See sm90/prefill/split_kv.cuh.
struct Cuts {
  int whole, places;
  int pieces;     // of each tile that is cut
  int made_here;  // the pieces that this thread block has claimed

  DEVICE bool is_piece(int claim) const { return CAN_CUT && claim >= whole; }
  DEVICE int tile_of(int claim) const { return is_piece(claim) ? whole + u32(claim - whole) / pieces : claim; }
};

// The scheduler's announcements. Nothing frees a slot: the scheduler is never more than one tile ahead of the key
// loader, that STAGES + 2 ahead of the consumers, and those QUERY_STAGES ahead of the last reader.
class TileQueue {
 public:
  DEVICE void init() {
    UNROLL for (int i = 0; i < SLOTS; i++) posted_[i].init(1);
    wanted_.init(1);
  }

  DEVICE Tile& draft(u32 turn) { return tiles_[turn % SLOTS]; }
  DEVICE void announce(u32 turn) { posted_[turn % SLOTS].arrive(); }

  DEVICE const Tile& take(u32 turn) {
    posted_[turn % SLOTS].wait(turn / SLOTS % 2);
    return peek(turn);
  }
  DEVICE const Tile& peek(u32 turn) const { return tiles_[turn % SLOTS]; }

  DEVICE void ask_for_next() { wanted_.arrive(); }
  DEVICE void wait_until_asked(u32 turn) { wanted_.wait(turn % 2); }

 private:
  static constexpr int SLOTS = 16;
  static_assert(4 + STAGES + QUERY_STAGES <= SLOTS, "a tile would be overwritten while it is in use");

  Tile tiles_[SLOTS];
  Barrier posted_[SLOTS], wanted_;
};

// A warpgroup's output is staged where its queries were.
using QueryBuffer = Panels<WGMMA_ROWS, larger(KEY_BYTES, 2 * HEAD_DIM_V)>;
using Keys = Supply<ELEMENT, HEAD_DIM>;
using Values = Supply<WEIGHT, HEAD_DIM_V>;

struct Shared {
  QueryBuffer queries[CONSUMERS][QUERY_STAGES];
  Keys::Buffers keys;
  Values::Buffers values;

  TileQueue tiles;
  Pipeline<QUERY_STAGES> query_pipes[CONSUMERS];  // a stage is freed once the output stands in it
  Keys::Pipe key_pipe;
  Values::Pipe value_pipe;
  Cuts cuts;  // the merge reads it, and the scheduler has no registers for it

  DEVICE void init() {
    tiles.init();
    UNROLL for (int i = 0; i < CONSUMERS; i++) query_pipes[i].init(1, WARPGROUP / WARP);
    key_pipe.init();
    value_pipe.init();
    publish_barriers();
  }
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the recipe asks for too little shared memory");
