// The first warpgroup brings in queries and keys.
#pragma once
#include "attention/loaders.cuh"
#include "latent/shared.cuh"

// It gathers 16 rows to a warp. Half of the lanes find the rows' rotary parts, and half their latent parts.
constexpr int WARP_ROWS = WARP / 2;
DEVICE int gathered_row() { return threadIdx.x / WARP * WARP_ROWS + lane() % WARP_ROWS; }
DEVICE bool finds_rotary() { return lane() < WARP_ROWS; }

// `count` of the block's rows exist.
template <bool READ_ONCE> DEVICE void gather_block(Block& to, const char* address, int count, Barrier& full) {
  const int first_row = threadIdx.x / WARP * WARP_ROWS;
  gather_rows<WARP_ROWS, READ_ONCE>(to.rotary, first_row, &address, 0, count - first_row);
  gather_rows<WARP_ROWS, READ_ONCE>(to.latent, first_row, &address, WARP_ROWS, count - first_row);
  full.arrive_after_copies();
}

// Any page size.
DEVICE void load_keys(const Params& p, Shared& shared, const Pool& k, const Pool& v, BlockSource from, Range items) {
  const auto look_up = [&](int slot) { return page_of(p, from.cache_row, slot, slot < from.slots.end); };
  int page = look_up(from.slots.begin + gathered_row());
  ROLLED for (int item = items.begin; item < items.end; item++, from.slots.begin += STEP_KEYS) {
    const int slot = from.slots.begin + gathered_row();
    const char* const key = (finds_rotary() ? k : v).row(page, row_in_page(p, slot), from.kv_head);
    page = look_up(slot + STEP_KEYS);  // before the copies, since a warp's loads return in order
    shared.key_pipe.wait_for_room(item);
    gather_block<READS_KEYS_ONCE>(shared.keys[item % STAGES], key, from.slots.end - from.slots.begin,
                                  shared.key_pipe.full(item));
  }
}

template <int COLUMNS> DEVICE void load_boxes(const Params& p, Shared& shared, const MappedTensor& cache,
                                              CachedBlock<COLUMNS> Block::* part, BlockSource from, Range items) {
  using Load = BlockLoader<Loader::page_boxes, COLUMNS>;
  ROLLED for (int item = items.begin; item < items.end; item++, from.slots.begin += STEP_KEYS) {
    const Load load(p, cache, from, Load::look_up(p, from));
    shared.key_pipe.wait_for_room(item);
    load.into(shared.keys[item % STAGES].*part, shared.key_pipe.full(item));
    __syncwarp();
  }
}

// Pages that the copy engine can take.
DEVICE void load_keys(const Params& p, Shared& shared, const MappedTensor& k, const MappedTensor& v,
                      const BlockSource& from, Range items) {
  const int warp = uniform(threadIdx.x / WARP);
  if (warp == 1) load_boxes<HEAD_DIM>(p, shared, k, &Block::rotary, from, items);
  if (warp == 2) load_boxes<HEAD_DIM_V>(p, shared, v, &Block::latent, from, items);
}

DEVICE void supply(const Params& p, Shared& shared, Share& share) {
  int turn = 0, item = 0;
  for_each_piece(p, share, [&](const Piece& piece, const Unit& unit, int steps) {
    const QueryRow row = unit.row(gathered_row());
    const char* const query = finds_rotary() ? row.in(p.q, p.q_batch_stride, p.q_row_stride, p.q_head_stride)
                                             : row.in(p.qv, p.qv_batch_stride, p.qv_row_stride, p.qv_head_stride);
    shared.query_pipe.wait_for_room(turn);
    gather_block<false>(shared.queries, query, unit.rows, shared.query_pipe.full(turn++));

    const int start = piece.request.k_start;
    const BlockSource from{
        cache_row(p, piece.request_index), unit.kv_head, {start + piece.keys.begin, start + piece.keys.end}};
    load_keys(p, shared, keys_in(p, p.k), values_in(p, p.v), from, {item, item + steps});
    item += steps;
  });
  wait_for_all_copies();
}
