// How the prefill kernel divides its rows, and its shared memory.
#pragma once
#include "common/smem_tile.cuh"
#include "common/tiles/claims.cuh"

constexpr int THREADS = WARPS * WARP;
constexpr int FRAGMENTS = WARP_ROWS / 16;  // of mma's accumulator, in each warp
static_assert(TILE_ROWS == WARPS * WARP_ROWS, "each row of a tile is one warp's");

// What Q K^T multiplies. Shared memory holds operands, so fp8 has been upcast by the time that it is read there.
constexpr Type QK_TYPE = Q_TYPE == Type::e4m3 ? Type::f16 : Q_TYPE;

using QueryTile = SmemTile<TILE_ROWS, 2 * HEAD_DIM>;
using OutputTile = SmemTile<TILE_ROWS, 2 * HEAD_DIM_V>;
using KeyBlock = SmemTile<BLOCK_KEYS, 2 * HEAD_DIM>;
using ValueBlock = SmemTile<BLOCK_KEYS, 2 * HEAD_DIM_V>;

struct Stage {
  KeyBlock keys;
  ValueBlock values;
};

// Where a tile's keys and values lie. The main loop has no registers for this, and reads it again for each block.
struct alignas(16) KvSource {
  const char *keys, *values;  // of the tile's head. Without pages, also of its row of the cache.
  const int* pages;           // its row of the page table
  int first_slot, end_key;
};

// The subtiles of Q that stay in registers have been read before the second stage is first filled, so they lie in it.
// The output is staged once all else has been read.
static_assert(LENT_BYTES <= sizeof(Stage), "the first block arrives while Q is read");
struct Shared {
  union {
    Stage stages[2];
    struct {
      char before_queries[2 * sizeof(Stage) - LENT_BYTES];
      QueryTile queries;
    };
    OutputTile output;
  };
  Tile tile;
  KvSource source;
  float scale;  // with the tile's descales
  Splitting splitting;
  TileOrder order;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the recipe asks for too little shared memory");
