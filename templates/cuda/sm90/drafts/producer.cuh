// The producer warpgroup finds the work tiles. Its first GATHER_WARPS warps load their keys, and as many their values.
#pragma once
#include "sm90/drafts/shared.cuh"

template <class Kind, class Source> DEVICE void load_blocks(const Params& p, const WorkTile& work, const Source& source,
                                                            typename Kind::Buffers& buffers, typename Kind::Pipe& pipe,
                                                            u32 item) {
  const int start = uniform(work.request().k_start);
  BlockSource from{
      uniform(work.cache_row(p)), work.tile(p).kv_head, {start + work.keys().begin, start + work.keys().end}};
  auto pages = Kind::Load::look_up(p, from, 0);
  ROLLED for (const u32 end = item + work.blocks; item != end; item++) {
    const typename Kind::Load load(p, source, from, pages);
    from.slots.begin += BLOCK_KEYS;
    pages = Kind::Load::look_up_next(p, from, pages);
    Kind::produce(load, buffers, pipe, item);
    __syncwarp();
  }
}

// The consumer has no buffer to load them into ahead of time.
DEVICE void prefetch_queries(const Params& p, const QTile& tile) {
  const char* const query = tile.row(threadIdx.x).in(p.q, p.q_batch_stride, p.q_row_stride, p.q_head_stride);
  if (threadIdx.x < tile.rows) UNROLL for (int at = 0; at < 2 * HEAD_DIM; at += 128) prefetch_to_l2(query + at);
  __syncwarp();
}

DEVICE void run_producer(const Params& p, Shared& shared) {
  Scheduler scheduler(p, shared.scheduler);
  const int role = uniform(threadIdx.x / WARP / GATHER_WARPS);
  ROLLED for (u32 iter = 0, item = 0;; iter++) {
    const WorkTile work = scheduler.publish_next(p, shared, iter);
    if (work.blocks == 0) break;
    prefetch_queries(p, work.tile(p));
    if (role == 0) load_blocks<Keys>(p, work, keys_in(p, p.k), shared.keys, shared.key_pipe, item);
    else if (role == 1) load_blocks<Values>(p, work, values_in(p, p.v), shared.values, shared.value_pipe, item);
    item += work.blocks;
  }
  if constexpr (LOADER == Loader::gather) cp_async_wait_all();
}
