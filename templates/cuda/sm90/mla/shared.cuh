// The latent kernel's unit of work, and its shared memory.
//
// One ring of blocks carries everything. A job takes one item for its queries, and then one for each step of keys.
// The first warpgroup fills an item, the second weighs it, and both add it to their columns of the output.
#pragma once
#include "common/scratch.cuh"
#include "common/stream_k.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"
#include "sm90/descriptors.cuh"
#include "sm90/pipeline.cuh"

static_assert(UNIT_ROWS == WGMMA_ROWS && STEP_KEYS == WGMMA_ROWS, "queries and keys share one layout and one loader");
constexpr int STAGES = 3, WARPS_A_GROUP = WARPGROUP / WARP;
static_assert(SCORER_COLUMNS % 64 == 0 && (HEAD_DIM_V - SCORER_COLUMNS) % PRODUCT_COLUMNS == 0,
              "products take whole panels");

// The address that a lane gives when its warp moves 16 columns of its 16 rows.
DEVICE int matrix_row() { return threadIdx.x / WARP % WARPS_A_GROUP * 16 + lane() % 16; }
template <class Buffer> DEVICE u32 matrices_of(const Buffer& buffer, int step) {
  return buffer.chunk_of_step(matrix_row(), step, lane() / 16);
}

DEVICE void gather_warpgroup() { wait_at_numbered(1 + threadIdx.x / WARPGROUP, WARPGROUP); }

// Where the warpgroups meet once a job's last factors are written. Each stage has its own, as the scorer may be ahead.
DEVICE int factors_barrier(u32 item) { return 3 + item % STAGES; }

// Rows of q and qv, or of k and v. Once a block has been scored, its weights take the place of its rotary part.
struct Block {
  Panels<WGMMA_ROWS, 2 * HEAD_DIM> rotary;
  Panels<WGMMA_ROWS, 2 * HEAD_DIM_V> latent;
};
static_assert(sizeof(Block::rotary) == WGMMA_ROWS * STEP_KEYS * 2, "the weights must fit");

// A piece in which this thread block's unit has rows.
struct Job {
  Piece piece;
  int steps;  // 0 says that there are no more jobs

  DEVICE Unit unit(const Params& p) const { return Unit(p, piece, blockIdx.x); }
  DEVICE bool is_cut() const { return piece.shares.end - piece.shares.begin > 1; }
  DEVICE PartialRow& partial(const Params& p, int half) const {
    return partial_row(p, piece.shares, blockIdx.y, blockIdx.x, fragment_row(half));
  }
};

// What a thread multiplies its two rows of the output by: before it adds a block, and after the job's last.
struct Factors {
  float2 before, after;
};

struct Shared {
  Block blocks[STAGES];
  decltype(Block::rotary) rotary_queries;
  Factors factors[STAGES][WARPGROUP / 4];
  Job jobs[2];  // each takes two items or more, so no more are in the ring
  int survey[WARPS_A_GROUP][WARP];
  Pipeline<STAGES> pipe;
  Barrier weighed[STAGES];

  DEVICE void init() {
    pipe.init(WARPS_A_GROUP, 2 * WARPS_A_GROUP);
    UNROLL for (Barrier& each : weighed) each.init(WARPS_A_GROUP);
    publish_barriers();
  }

  DEVICE Block& block(u32 item) { return blocks[item % STAGES]; }
  DEVICE Job& job(u32 turn) { return jobs[turn % 2]; }
  DEVICE Factors& factors_of(u32 item) { return factors[item % STAGES][threadIdx.x % WARPGROUP / 4]; }
  DEVICE void wait_until_weighed(u32 item) { weighed[item % STAGES].wait(item / STAGES % 2); }

  DEVICE void release(u32 item) {
    __syncwarp();
    pipe.free(item).arrive_if(lane() == 0);
  }
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the recipe asks for too little shared memory");
