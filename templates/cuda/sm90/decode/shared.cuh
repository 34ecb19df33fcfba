// How the decode kernel divides its rows, and its shared memory.
#pragma once
#include "common/scratch.cuh"
#include "common/smem_tile.cuh"
#include "common/stream_k.cuh"

constexpr int THREADS = WARPS * WARP;
constexpr int KEY_BYTES = HEAD_DIM * bytes_of(CACHE), VALUE_BYTES = HEAD_DIM_V * bytes_of(CACHE);

// What the tensor cores multiply. An fp8 cache is widened on its way into registers.
constexpr Type OPERAND = CACHE == Type::e4m3 ? Type::f16 : CACHE;

// A team of warps serves one unit. A thread block's warps are dealt to its teams in turn.
DEVICE int log2_teams(const Params& p) { return BALANCES ? p.log2_teams : 0; }
DEVICE int teams(const Params& p) { return 1 << log2_teams(p); }
DEVICE Unit unit_of_team(const Params& p, const Piece& piece, int team) {
  return Unit(p, piece, blockIdx.x * teams(p) + team);
}

// A warp streams keys and values through a ring of its own, and then leaves its results in the same place.
union WarpMemory {
  struct {
    Panels<STEP_KEYS, KEY_BYTES> keys;
    Panels<STEP_KEYS, VALUE_BYTES> values;
  } stages[STAGES];
  PartialRow results[UNIT_ROWS];
};

struct Shared {
  WarpMemory warps[WARPS];
  union {
    int survey[WARPS][WARP];
    u32 tickets_won;
    volatile int unread[THREADS];
  };
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the recipe asks for too little shared memory");
