// How the decode kernel divides its rows, and its shared memory.
#pragma once
#include "common/scratch.cuh"
#include "common/smem_tile.cuh"
#include "common/stream_k.cuh"

constexpr int THREADS = WARPS * WARP;
constexpr int KEY_BYTES = HEAD_DIM * bytes_of(KV_TYPE), VALUE_BYTES = HEAD_DIM_V * bytes_of(KV_TYPE);

// What the tensor cores multiply. An fp8 cache is upcast on its way into registers.
constexpr Type OPERAND = KV_TYPE == Type::e4m3 ? Type::f16 : KV_TYPE;

// A CTA serves one Q tile or several, and its warps go round-robin to those.
DEVICE int log2_tiles_per_cta(const Params& p) { return STREAM_K ? p.log2_tiles_per_cta : 0; }
DEVICE int tiles_per_cta(const Params& p) { return 1 << log2_tiles_per_cta(p); }
DEVICE QTile tile_of_cta(const Params& p, const Split& split, int local_tile) {
  return QTile(p, split, blockIdx.x * tiles_per_cta(p) + local_tile);
}

// A warp streams keys and values through stages of its own, and then leaves its results in the same memory.
union WarpMemory {
  struct {
    SmemTile<BLOCK_KEYS, KEY_BYTES> keys;
    SmemTile<BLOCK_KEYS, VALUE_BYTES> values;
  } stages[STAGES];
  PartialRow results[TILE_ROWS];
};

struct Shared {
  WarpMemory warps[WARPS];
  union {
    int partition[WARPS][WARP];
    u32 tickets_won;
    volatile int unread[THREADS];
  };
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the recipe asks for too little shared memory");
