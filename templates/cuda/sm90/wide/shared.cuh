// The wide kernel's shared memory. `WorkTile` and `Scheduler` are those of stream_k/work.cuh or of tile_work.cuh.
//
// One pipeline carries everything. A work tile takes one item for its queries, and then one for each block of keys.
// Values that are not the keys have items of their own, in the order of their use: K0, K1, V0, K2, V1 and so on.
// A step is a work tile's start, or one of its blocks. So where the values are the keys, steps and items count alike.
#pragma once
#include "common/paged_kv.cuh"
#include "ptx/cluster.cuh"
#include "ptx/tma.cuh"
#include "sm90/descriptors.cuh"
#include "sm90/pipeline.cuh"
#include "sm90/warpgroups.cuh"

static_assert(BLOCK_KEYS == WGMMA_ROWS, "queries and keys share one layout and one loader");
constexpr int STAGES = 3;
constexpr bool UPCASTS = KV_TYPE == Type::e4m3;  // in shared memory, to OPERAND
static_assert(QK_GROUP_COLUMNS % 64 == 0 && PV_GROUP_COLUMNS % WGMMA_COLUMNS == 0, "a wgmma takes whole subtiles");

// Under MLA and sparse attention, the values are the keys' NoPE part. A wide head counts as a NoPE part alone.
constexpr bool LATENT = QV || INDICES;
constexpr int NOPE_DIM = LATENT ? HEAD_DIM_V : HEAD_DIM;

// There the QK warpgroup does most of an upcast, and P V cannot wait for the next scores: the stages would not suffice.
constexpr int UPCAST_STEPS = 4, QK_UPCAST_STEPS = UPCASTS && LATENT ? 3 : 0;
constexpr bool DEFERS_PV = QK_UPCAST_STEPS == 0;

template <class AnyParams> DEVICE bool has_own_values(const AnyParams& p) {
  if constexpr (LATENT) return false;
  else return !values_are_keys(p, p.k_address, p.v_address);
}

// Where the warpgroups meet once the final scales are written. One for each stage, as QK may be ahead of PV.
DEVICE int factors_barrier(u32 step) { return 8 + step % STAGES; }

// Rows of queries, keys or values. Once a block has been scored, its P overwrites a RoPE part.
struct Block {
  SmemTile<WGMMA_ROWS, 2 * (ROPE_DIM ? ROPE_DIM : BLOCK_KEYS)> rope;
  SmemTile<WGMMA_ROWS, 2 * STAGE_COLUMNS> nope;
};
static_assert(sizeof(Block::rope) == WGMMA_ROWS * BLOCK_KEYS * 2, "P must fit");

// What a thread multiplies its two rows of the output by: before it adds a block, and after the last.
struct Factors {
  float2 rescale, final_scale;
};

struct Shared {
  Block blocks[STAGES];
  SmemTile<ROPE_DIM ? WGMMA_ROWS : 8, SWIZZLE_BYTES> q_rope;
  Factors factors[STAGES][WARPGROUP / 4];
  WorkTile work_tiles[2];  // each takes two items or more, so no more are in the pipeline
  Scheduler::Memory scheduler;
  Pipeline<STAGES> pipe;
  Barrier upcast[STAGES], probs_ready[STAGES];
  alignas(8) u16 existing_keys[STAGES][WARPS_PER_GROUP];  // with INDICES, a bit for each key of a block

  DEVICE void init() {
    scheduler.init();
    pipe.init(WARPS_PER_GROUP, CLUSTER_CTAS * 2 * WARPS_PER_GROUP);
    UNROLL for (Barrier& barrier : probs_ready) barrier.init(WARPS_PER_GROUP);
    UNROLL for (Barrier& barrier : upcast) barrier.init(QK_UPCAST_STEPS ? 2 * WARPS_PER_GROUP : WARPS_PER_GROUP);
    fence_barrier_init();
  }

  DEVICE Block& block(u32 item) { return blocks[item % STAGES]; }
  DEVICE u16* existing(u32 item) { return existing_keys[item % STAGES]; }
  DEVICE WorkTile& work(u32 iter) { return work_tiles[iter % 2]; }

  DEVICE auto& probs(u32 step) { return blocks[step % STAGES].rope; }
  DEVICE Factors& factors_of(u32 step) { return factors[step % STAGES][threadIdx.x % WARPGROUP / 4]; }
  DEVICE void publish(u32 step) { probs_ready[step % STAGES].arrive_if(lane() == 0); }
  DEVICE void wait_for_probs(u32 step) { probs_ready[step % STAGES].wait(step / STAGES % 2); }

  // Until the tensor cores can use the item.
  DEVICE void wait_ready(u32 item) {
    if constexpr (UPCASTS) return upcast[item % STAGES].wait(item / STAGES % 2);
    pipe.wait_full(item);
    if constexpr (LOADER == Loader::gather) fence_proxy_async();
  }

  DEVICE void release(u32 item) {
    __syncwarp();
    if constexpr (CLUSTER_CTAS > 1) arrive_in_if(lane() < CLUSTER_CTAS, lane() % CLUSTER_CTAS, pipe.empty(item));
    else pipe.empty(item).arrive_if(lane() == 0);
  }
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the recipe asks for too little shared memory");
