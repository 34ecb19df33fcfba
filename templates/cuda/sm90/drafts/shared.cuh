// The shared memory of the kernel for drafts.
#pragma once
#include "sm90/kv_pipeline.cuh"
#include "sm90/stream_k/work.cuh"

using Keys = KvPipeline<KV_TYPE, HEAD_DIM>;
using Values = KvPipeline<KV_TYPE, HEAD_DIM_V>;

struct Shared {
  SmemTile<WGMMA_ROWS, 2 * HEAD_DIM> queries;
  Keys::Buffers keys;
  Values::Buffers values;

  WorkTile work_tiles[2];
  Scheduler::Memory scheduler;
  Pipeline<2> work_pipe;
  Keys::Pipe key_pipe;
  Values::Pipe value_pipe;

  DEVICE void init() {
    work_pipe.init(1, WARPS_PER_GROUP);
    key_pipe.init();
    value_pipe.init();
    fence_barrier_init();
  }

  DEVICE WorkTile& work(u32 iter) { return work_tiles[iter % 2]; }
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the recipe asks for too little shared memory");
