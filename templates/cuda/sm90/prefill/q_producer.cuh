// One thread brings in the consumers' queries, and sends off the outputs that they leave in the same buffers.
#pragma once
#include "sm90/prefill/shared.cuh"
#include "sm90/tma.cuh"

DEVICE Box rows_of(const MappedTensor& tensor, const Tile& tile, int consumer) {
  const int start = tile.request.q_start;
  return Box(tensor, tile.request_index, tile.head,
             {start + tile.first_token_of(consumer), start + tile.request.q_length});
}

DEVICE void load_queries(const Params& p, Shared& shared, const Tile& tile, u32 turn, int consumer) {
  Barrier& full = shared.query_pipes[consumer].full(turn);
  if (!tile.blocks || !tile.has_work_for(consumer)) return full.arrive();
  full.arrive_and_expect(WGMMA_ROWS * round_up(KEY_BYTES, PANEL_ROW_BYTES));
  const Box box = rows_of({p.q, p.q_batch_stride, p.q_row_stride}, tile, consumer);
  box.load<ELEMENT, HEAD_DIM>(shared.queries[consumer][turn % QUERY_STAGES], 0, full);
}

DEVICE void store_output(const Params& p, Shared& shared, u32 turn, int consumer) {
  shared.query_pipes[consumer].wait_for_room(turn + QUERY_STAGES);
  const Tile& tile = shared.tiles.peek(turn);
  if (!tile.has_work_for(consumer) || tile.is_piece()) return;
  const Box box = rows_of({p.out_map, p.out_batch_stride, p.out_row_stride}, tile, consumer);
  box.store<OUTPUT, HEAD_DIM_V>(shared.queries[consumer][turn % QUERY_STAGES]);
  wait_until_boxes_are_read();
}

DEVICE void move_queries_and_outputs(const Params& p, Shared& shared) {
  u32 tiles = INT_LARGEST;  // until the scheduler announces the end
  ROLLED for (u32 turn = 0; turn < tiles + QUERY_STAGES; turn++) {
    ROLLED for (int consumer = 0; consumer < CONSUMERS; consumer++) {
      if (turn >= QUERY_STAGES) store_output(p, shared, turn - QUERY_STAGES, consumer);
      if (turn > tiles) continue;
      const Tile& tile = shared.tiles.take(turn);
      load_queries(p, shared, tile, turn, consumer);
      if (!tile.blocks) tiles = turn;
    }
  }
  wait_until_boxes_are_written();
}
