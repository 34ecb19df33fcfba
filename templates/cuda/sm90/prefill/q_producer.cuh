// One thread loads the consumers' queries by TMA, and stores the outputs that they leave in the same buffers.
#pragma once
#include "sm90/prefill/shared.cuh"
#include "sm90/tma.cuh"

DEVICE Box rows_of(const MappedTensor& tensor, const Tile& tile, int consumer) {
  const int start = tile.request.q_start;
  return Box(tensor, tile.request_index, tile.head, {start + tile.first_token_of(consumer), start + tile.end_token()});
}

DEVICE void load_queries(const Params& p, Shared& shared, const Tile& tile, u32 iter, int consumer) {
  Barrier& full = shared.query_pipes[consumer].full(iter);
  if (!tile.blocks || !tile.has_work_for(consumer)) return full.arrive();
  full.arrive_and_expect((WGMMA_ROWS - SPARE_ROWS) * round_up(KEY_BYTES, SWIZZLE_BYTES));
  const Box box = rows_of({p.q, p.q_batch_stride, p.q_row_stride}, tile, consumer);
  box.load<Q_TYPE, HEAD_DIM>(shared.queries[consumer][iter % QUERY_STAGES], 0, full);
}

DEVICE void store_output(const Params& p, Shared& shared, u32 iter, int consumer) {
  shared.query_pipes[consumer].wait_empty(iter + QUERY_STAGES);
  const Tile& tile = shared.tiles.peek(iter);
  if (!tile.has_work_for(consumer) || tile.is_split()) return;
  const Box box = rows_of({p.out_map, p.out_batch_stride, p.out_row_stride}, tile, consumer);
  box.store<O_TYPE, HEAD_DIM_V>(shared.queries[consumer][iter % QUERY_STAGES]);
  tma_store_wait_read();
}

DEVICE void load_queries_and_store_outputs(const Params& p, Shared& shared) {
  u32 tiles = MAX_INT;  // until the scheduler publishes the end
  ROLLED for (u32 iter = 0; iter < tiles + QUERY_STAGES; iter++) {
    ROLLED for (int consumer = 0; consumer < CONSUMERS; consumer++) {
      if (iter >= QUERY_STAGES) store_output(p, shared, iter - QUERY_STAGES, consumer);
      if (iter > tiles) continue;
      const Tile& tile = shared.tiles.wait(iter);
      load_queries(p, shared, tile, iter, consumer);
      if (!tile.blocks) tiles = iter;
    }
  }
  tma_store_wait();
}
