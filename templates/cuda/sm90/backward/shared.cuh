// The shared memory through which the backward kernel's warps talk.
#pragma once
#include "common/smem_tile.cuh"
#include "sm90/backward/scratch.cuh"
#include "sm90/pipeline.cuh"
#include "sm90/warpgroups.cuh"

// Which of dK and dV a consumer sums.
enum class Role { both, values, keys };

DEVICE constexpr int key_group_of(int consumer) { return SPLITS_ROLES ? 0 : consumer; }

// What leaves a consumer at a time: a chunk of float32 sums, or finished columns of dK or dV.
union OutBuffer {
  static constexpr int COLUMNS = 128;
  Chunk chunk;
  SmemTile<GROUP_KEYS, 2 * COLUMNS> rounded;
};

using KeyBuffer = SmemTile<GROUP_KEYS, 2 * DQ_COLUMNS>;
using ValueBuffer = SmemTile<GROUP_KEYS, 2 * HEAD_DIM_V>;
using QueryBuffer = SmemTile<BLOCK_QUERIES, 2 * HEAD_DIM>;
using DoutBuffer = SmemTile<BLOCK_QUERIES, 2 * HEAD_DIM_V>;
using DsBuffer = SmemTile<GROUP_KEYS, 2 * BLOCK_QUERIES>;

// A consumer writes a step's dS while the other may still read the last step's, unless it has had to wait for its P.
constexpr int DS_STAGES = SPLITS_ROLES ? 1 : 2, TILE_STAGES = 4;

struct Shared {
  KeyBuffer keys[KEY_GROUPS];
  ValueBuffer values[KEY_GROUPS];
  QueryBuffer queries[Q_STAGES];
  DoutBuffer douts[DOUT_STAGES];
  DsBuffer ds[DS_STAGES][KEY_GROUPS];
  OutBuffer outs[CONSUMERS][OUT_STAGES];
  RowStatistics statistics[Q_STAGES];  // they come and go with the queries
  float4 passed_p[SPLITS_ROLES ? BLOCK_QUERIES / 8 : 1][SPLITS_ROLES ? WARPGROUP : 1];  // from one role to the other
  Tile tiles[TILE_STAGES];

  Pipeline<TILE_STAGES> tile_pipe;
  Pipeline<1> key_pipe, value_pipe;
  Pipeline<Q_STAGES> query_pipe;
  Pipeline<DOUT_STAGES> dout_pipe;
  Pipeline<OUT_STAGES> out_pipes[CONSUMERS];
  Barrier ds_stored, p_stored;

  DEVICE void init() {
    constexpr int CONSUMER_WARPS = CONSUMERS * WARPS_PER_GROUP;
    tile_pipe.init(1, CONSUMER_WARPS + CONSUMERS + 1);  // the writers and the keys' producer read tiles too
    key_pipe.init(1, CONSUMERS);
    value_pipe.init(1, CONSUMERS);
    query_pipe.init(1, CONSUMERS);
    dout_pipe.init(1, CONSUMERS);
    UNROLL for (auto& pipe : out_pipes) pipe.init(WARPS_PER_GROUP, 1);
    ds_stored.init(KEY_GROUPS * WARPS_PER_GROUP);
    p_stored.init(WARPS_PER_GROUP);
    fence_barrier_init();
  }

  // `iter` counts a CTA's tiles.
  DEVICE const Tile& wait_for_tile(u32 iter) {
    tile_pipe.wait_full(iter);
    return tiles[tile_pipe.stage(iter)];
  }
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the recipe asks for too little shared memory");

// A thread's first COUNT elements of an accumulator, laid out as in a chunk.
template <int COUNT, class Rows> DEVICE void store_fragment(Rows& to, const float* x) {
  UNROLL for (int i = 0; i < COUNT; i += 4) to[i / 4][threadIdx.x % WARPGROUP] = {x[i], x[i + 1], x[i + 2], x[i + 3]};
}
template <int COUNT, class Rows> DEVICE void load_fragment(float* x, const Rows& from) {
  UNROLL for (int i = 0; i < COUNT; i += 4) {
    const float4 four = from[i / 4][threadIdx.x % WARPGROUP];
    x[i] = four.x, x[i + 1] = four.y, x[i + 2] = four.z, x[i + 3] = four.w;
  }
}

// One lane arrives, once all of the warp's lanes have come this far.
DEVICE void arrive_as_warp(Barrier& barrier) {
  __syncwarp();
  barrier.arrive_if(lane() == 0);
}
