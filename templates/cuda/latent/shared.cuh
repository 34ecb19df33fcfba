// The latent kernel's unit of work, and its shared memory.
#pragma once
#include "attention/shares.cuh"
#include "attention/unit.cuh"
#include "panels.cuh"
#include "pipeline.cuh"
#include "ptx/wgmma.cuh"

static_assert(UNIT_ROWS == WGMMA_ROWS && STEP_KEYS == WGMMA_ROWS, "queries and keys share one layout and one loader");
constexpr int STAGES = 2, HALF_COLUMNS = HEAD_DIM_V / 2;
static_assert(HALF_COLUMNS % 64 == 0, "each consumer takes whole panels of the values");

// Rows of q and qv, or of k and v.
struct Block {
  Panels<WGMMA_ROWS, 2 * HEAD_DIM> rotary;
  Panels<WGMMA_ROWS, 2 * HEAD_DIM_V> latent;
};

// From each thread of the scoring consumer to the thread in the same place in the other.
struct Handover {
  uint4 weights[STEP_KEYS / 16][WARPGROUP];
  float4 bases_and_sums[WARPGROUP];
};

struct Shared {
  Block queries, keys[STAGES];
  Handover handover;
  Pipeline<1> query_pipe, handover_pipe;
  Pipeline<STAGES> key_pipe;
  int line_lengths[3 * WARPGROUP / WARP];

  DEVICE void init() {
    query_pipe.init(WARPGROUP, 1);
    handover_pipe.init(WARPGROUP, WARPGROUP);
    key_pipe.init(LOADER == Loader::gather ? WARPGROUP : 2, 2);
    publish_barriers();
  }
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the recipe asks for too little shared memory");

// Calls `run(piece, unit, steps)` for each piece in which this thread block's unit has rows.
// There is at least one step.
template <class Run> DEVICE void for_each_piece(const Params& p, Share& share, Run run) {
  for (Piece piece; share.next(piece);) {
    const Unit unit(p, piece.request, piece.request_index, blockIdx.x);
    if (uniform(unit.rows) <= 0) continue;
    piece.keys.end = min(piece.keys.end, piece.request.keys_seen_by_any(p, unit.tokens()).end);
    run(piece, unit, uniform(max(ceil_div(piece.keys.end - piece.keys.begin, STEP_KEYS), 1)));
    __syncwarp();
  }
}
