// The MLA kernel's work tiles, and its shared memory.
//
// One pipeline carries everything. A work tile takes one item for its queries, and then one for each block of keys. The
// PV warpgroup fills a stage, the QK warpgroup computes its P, and both add P V to their columns of the output.
#pragma once
#include "common/scratch.cuh"
#include "common/stream_k.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"
#include "sm90/descriptors.cuh"
#include "sm90/pipeline.cuh"

static_assert(TILE_ROWS == WGMMA_ROWS && BLOCK_KEYS == WGMMA_ROWS, "queries and keys share one layout and one loader");
constexpr int STAGES = 3, WARPS_PER_GROUP = WARPGROUP / WARP;
constexpr bool UPCASTS = KV_TYPE == Type::e4m3;  // in shared memory, to OPERAND
static_assert(QK_GROUP_COLUMNS % 64 == 0 && (HEAD_DIM_V - QK_GROUP_COLUMNS) % WGMMA_COLUMNS == 0,
              "a wgmma takes whole subtiles");

// The address that a lane gives when its warp moves 16 columns of its 16 rows.
DEVICE int matrix_row() { return threadIdx.x / WARP % WARPS_PER_GROUP * 16 + lane() % 16; }
template <class Buffer> DEVICE u32 matrix_address(const Buffer& buffer, int step) {
  return buffer.chunk_of_step(matrix_row(), step, lane() / 16);
}

DEVICE void sync_warpgroup() { named_barrier_sync(1 + threadIdx.x / WARPGROUP, WARPGROUP); }

// Where the warpgroups meet once the final scales are written. One for each stage, as QK may be ahead of PV.
DEVICE int factors_barrier(u32 item) { return 3 + item % STAGES; }

// Rows of q and qv, or of k and v: the RoPE part, and the NoPE part that is also the value. Once a block has been
// scored, its P overwrites its RoPE part.
struct Block {
  SmemTile<WGMMA_ROWS, 2 * (ROPE_DIM ? ROPE_DIM : BLOCK_KEYS)> rope;
  SmemTile<WGMMA_ROWS, 2 * HEAD_DIM_V> nope;
};
static_assert(sizeof(Block::rope) == WGMMA_ROWS * BLOCK_KEYS * 2, "P must fit");

// A split in which this CTA's Q tile has rows.
struct WorkTile {
  Split split;
  int blocks;  // 0 says that there is no more work

  DEVICE QTile tile(const Params& p) const { return QTile(p, split, blockIdx.x); }
  DEVICE bool is_split() const { return split.ranges.end - split.ranges.begin > 1; }
  DEVICE PartialRow& partial(const Params& p, int half) const {
    return partial_row(p, split.ranges, blockIdx.y, blockIdx.x, fragment_row(half));
  }
};

// What a thread multiplies its two rows of the output by: before it adds a block, and after the last.
struct Factors {
  float2 rescale, final_scale;
};

struct Shared {
  Block blocks[STAGES];
  decltype(Block::rope) q_rope;
  Factors factors[STAGES][WARPGROUP / 4];
  WorkTile work_tiles[2];  // each takes two items or more, so no more are in the pipeline
  int partition[WARPS_PER_GROUP][WARP];
  Pipeline<STAGES> pipe;
  Barrier probs_ready[STAGES];
  alignas(8) u16 existing_keys[STAGES][WARPS_PER_GROUP];  // with INDICES, a bit for each key of a block

  DEVICE void init() {
    pipe.init(WARPS_PER_GROUP, 2 * WARPS_PER_GROUP);
    UNROLL for (Barrier& barrier : probs_ready) barrier.init(WARPS_PER_GROUP);
    fence_barrier_init();
  }

  DEVICE Block& block(u32 item) { return blocks[item % STAGES]; }
  DEVICE u16* existing(u32 item) { return existing_keys[item % STAGES]; }
  DEVICE WorkTile& work(u32 iter) { return work_tiles[iter % 2]; }
  DEVICE Factors& factors_of(u32 item) { return factors[item % STAGES][threadIdx.x % WARPGROUP / 4]; }
  DEVICE void wait_for_probs(u32 item) { probs_ready[item % STAGES].wait(item / STAGES % 2); }

  DEVICE void release(u32 item) {
    __syncwarp();
    pipe.empty(item).arrive_if(lane() == 0);
  }
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the recipe asks for too little shared memory");
