// How the decode kernel divides its rows, and its shared memory.
#pragma once
#include "attention/partial.cuh"
#include "attention/shares.cuh"
#include "panels.cuh"

constexpr int KEY_BYTES = HEAD_DIM * bytes_of(CACHE), VALUE_BYTES = HEAD_DIM_V * bytes_of(CACHE);

// What the tensor cores multiply. An fp8 cache is widened on its way into registers.
constexpr Type OPERAND = CACHE == Type::e4m3 ? Type::f16 : CACHE;

// A team of warps serves one unit. A thread block has `p.teams` teams, and its warps are dealt to them in turn.
DEVICE Unit unit_of_team(const Params& p, const Piece& piece, int team) {
  return Unit(p, piece.request, piece.request_index, blockIdx.x * p.teams + team);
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
  PartialRow inbox[UNIT_ROWS + MOST_IN_CLUSTER - 1];
  int line_lengths[WARPS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the recipe asks for too little shared memory");
