// The swapped kernel's shared memory, and where its threads find their parts of the transposed matrices.
#pragma once
#include "ptx/tma.cuh"
#include "sm90/descriptors.cuh"
#include "sm90/pipeline.cuh"
#include "sm90/stream_k/work.cuh"

constexpr int NOPE_DIM = 512, STAGE_COLUMNS = NOPE_DIM, PV_WARPS = 2 * WARPS_PER_GROUP;
static_assert(HEAD_DIM_V == NOPE_DIM && ROPE_DIM == 64 && BLOCK_KEYS == WGMMA_ROWS && KV_TYPE == Type::e4m3);

// A query is a column of the accumulators here. A thread's element i is in `query_of(i)`, which is its own `mine(i)`.
constexpr int FRAGMENT = TILE_ROWS / 2, MY_QUERIES = TILE_ROWS / 4;
DEVICE int query_of(int i) { return fragment_column(i) + first_column(); }
DEVICE constexpr int mine(int i) { return i / 4 * 2 + i % 2; }

// Keys as they lie in the cache. A chunk is 16 bytes.
template <bool PACKED> struct Keys {
  static constexpr int ROW_BYTES = SWIZZLE_BYTES;  // from one key to the next
  SmemTile<BLOCK_KEYS, ROPE_DIM> rope;
  SmemTile<BLOCK_KEYS, NOPE_DIM> nope;

  DEVICE u32 rope_chunk(int key, int step, int half) const { return rope.chunk_of_step(key, step, half); }
  DEVICE u32 nope_chunk(int key, int step, int half) const { return nope.chunk_of_step(key, step, half); }
  DEVICE float scale(int, int) const { return 1; }
  DEVICE static u32 upcast(u32 four, int half, float, float) { return upcast_to<OPERAND>(four, half); }
};

// 512 fp8 channels, a float32 scale for each 128, and the RoPE part in bfloat16. With an odd number of chunks to a key,
// ldmatrix needs no swizzle.
template <> struct alignas(128) Keys<true> {
  static constexpr int ROW_BYTES = 656, ROPE_AT = NOPE_DIM + 16;
  char bytes[BLOCK_KEYS * ROW_BYTES];

  DEVICE u32 start_of(int key) const { return shared_address(this) + key * ROW_BYTES; }
  DEVICE u32 rope_chunk(int key, int step, int half) const { return nope_chunk(key, step, half) + ROPE_AT; }
  DEVICE u32 nope_chunk(int key, int step, int half) const { return start_of(key) + half * 16 + step * STEP_BYTES; }
  DEVICE float scale(int key, int channel) const { return load_float(start_of(key) + NOPE_DIM + channel / 128 * 4); }

  DEVICE static u32 upcast(u32 four, int half, float low_scale, float high_scale) {
    const auto [low, high] = unpack_f16(upcast_to_f16(four, half));
    return pack<Type::bf16>(low * low_scale, high * high_scale);
  }
};
using Block = Keys<INDICES>;

// Where a query's output goes, and what it is multiplied by. The address is null for the tile's padding.
struct alignas(16) Result {
  char* address;
  float factor;
};

struct Shared {
  SmemTile<TILE_ROWS, (NOPE_DIM + ROPE_DIM) * bytes_of(Q_TYPE)> queries;
  SmemTile<BLOCK_KEYS, 2 * TILE_ROWS> probs[2];
  Block blocks[STAGES];

  alignas(16) float row_max[TILE_ROWS], largest_logits[TILE_ROWS], of_warps[WARPS_PER_GROUP][TILE_ROWS];
  alignas(16) float rescale[2][TILE_ROWS];
  int must_rescale[2];
  Range visible[TILE_ROWS];
  Result results[TILE_ROWS];

  WorkTile work_tiles[2];
  Scheduler::Memory scheduler;
  Pipeline<STAGES> pipe;
  Pipeline<2> work_pipe, prob_pipe;
  u16 existing_keys[STAGES][WARPS_PER_GROUP];  // with INDICES, a bit for each key of a block

  DEVICE void init() {
    pipe.init(WARPS_PER_GROUP, PV_WARPS);
    work_pipe.init(1, PV_WARPS);
    prob_pipe.init(WARPS_PER_GROUP, PV_WARPS);
    fence_barrier_init();
  }

  DEVICE Block& block(u32 item) { return blocks[item % STAGES]; }
  DEVICE u16* existing(u32 item) { return existing_keys[item % STAGES]; }
  DEVICE WorkTile& work(u32 iter) { return work_tiles[iter % 2]; }
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the recipe asks for too little shared memory");

// Where the three consumer warpgroups meet at the start of a work tile, and at its end.
constexpr int QUERIES_BARRIER = 5, RESULTS_BARRIER = 6, CONSUMER_THREADS = 3 * WARPGROUP;

DEVICE void arrive_for_warp(Barrier& barrier) {
  __syncwarp();
  barrier.arrive_if(lane() == 0);
}
