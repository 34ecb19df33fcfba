// The shared memory through which the prefill kernel's warps talk.
#pragma once
#include "common/tiles/order.cuh"
#include "sm90/kv_pipeline.cuh"

// Keys are multiplied in the type of Q, and values in that of P.
constexpr int KEY_BYTES = HEAD_DIM * bytes_of(Q_TYPE);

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
  Splitting splitting;  // the merge reads it, and the scheduler has no registers for it
  TileOrder order;

  DEVICE void init() {
    tiles.init();
    UNROLL for (int i = 0; i < CONSUMERS; i++) query_pipes[i].init(1, WARPGROUP / WARP);
    key_pipe.init();
    value_pipe.init();
    fence_barrier_init();
  }
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the recipe asks for too little shared memory");
