// The two threads that load: one claims tiles and streams their queries, and one fetches each tile's keys and values.
#pragma once
#include "sm90/backward/shared.cuh"
#include "sm90/tma.cuh"

DEVICE Box key_box(const MappedTensor& tensor, const Tile& tile, int group) {
  const int start = tile.request.k_start;
  return Box(tensor, tile.request_index, tile.kv_head, {start + tile.keys(group).begin, start + tile.request.k_length});
}

DEVICE void load_step(const Params& p, Shared& shared, const Tile& tile, int block, int head, u32 step) {
  const Range rows{tile.request.q_start + block * BLOCK_QUERIES, tile.request.q_start + tile.request.q_length};

  shared.query_pipe.wait_empty(step);
  Barrier& queries_full = shared.query_pipe.full(step);
  queries_full.arrive_and_expect(QueryBuffer::BYTES + sizeof(RowStatistics));
  Box({p.q, p.q_batch_stride, p.q_row_stride}, tile.request_index, head, rows)
      .load<Q_TYPE, HEAD_DIM>(shared.queries[step % Q_STAGES], 0, queries_full);
  bulk_load(shared_address(&shared.statistics[step % Q_STAGES]), &Scratch{p}.statistics(tile.first_block + block, head),
            sizeof(RowStatistics), queries_full);

  shared.dout_pipe.wait_empty(step);
  Barrier& douts_full = shared.dout_pipe.full(step);
  douts_full.arrive_and_expect(DoutBuffer::BYTES);
  Box({p.dout, p.dout_batch_stride, p.dout_row_stride}, tile.request_index, head, rows)
      .load<Q_TYPE, HEAD_DIM_V>(shared.douts[step % DOUT_STAGES], 0, douts_full);
}

// A tile is claimed once the last loads of the one before it are on their way, which is a step or two before its start.
DEVICE void claim_tiles_and_load_queries(const Params& p, Shared& shared) {
  TileList& list = Scratch{p}.list();
  ROLLED for (u32 iter = 0, step = 0;; iter++) {
    shared.tile_pipe.wait_empty(iter);
    Tile& tile = shared.tiles[iter % TILE_STAGES];
    const u32 claim = atomicAdd(&list.claimed, 1);
    if (claim < list.count) tile = list.tiles()[claim];
    else tile.index = -1;
    shared.tile_pipe.full(iter).arrive();
    if (tile.index < 0) return;
    for_each_step(p, tile.blocks, tile.part,
                  [&](int block, int head) { load_step(p, shared, tile, block, head, step++); });
  }
}

template <int COLUMNS, class Buffer>
DEVICE void load_groups(const MappedTensor& tensor, const Tile& tile, Buffer* to, Pipeline<1>& pipe, u32 item) {
  pipe.wait_empty(item);
  pipe.full(item).arrive_and_expect(KEY_GROUPS * Buffer::BYTES);
  ROLLED for (int group = 0; group < KEY_GROUPS; group++) {
    key_box(tensor, tile, group).load<Q_TYPE, COLUMNS, true>(to[group], 0, pipe.full(item));
  }
}

DEVICE void load_keys_and_values(const Params& p, Shared& shared) {
  ROLLED for (u32 iter = 0, item = 0;; iter++) {
    const Tile& tile = shared.wait_for_tile(iter);
    if (tile.index < 0) return;
    if (tile.blocks.end) {
      const MappedTensor k{p.k, p.k_batch_stride, p.k_row_stride}, v{p.v, p.v_batch_stride, p.v_row_stride};
      // The keys' buffer is in use until a tile's last product, so the next keys wait in L2.
      ROLLED for (int group = 0; group < KEY_GROUPS; group++) key_box(k, tile, group).prefetch<Q_TYPE, HEAD_DIM>();
      load_groups<HEAD_DIM_V>(v, tile, shared.values, shared.value_pipe, item);
      load_groups<DQ_COLUMNS>(k, tile, shared.keys, shared.key_pipe, item);
      item++;
    }
    shared.tile_pipe.empty(iter).arrive();
  }
}
