// The first warpgroup gathers queries and keys, 16 rows to a warp. Half of its lanes find the rows' rotary parts, and
// half their latent parts.
#pragma once
#include "attention/pages.cuh"
#include "latent/shared.cuh"

constexpr int WARP_ROWS = WARP / 2;

// `count` of the block's rows exist.
template <bool READ_ONCE> DEVICE void gather_block(Block& to, const char* address, int count, Barrier& full) {
  const int first_row = threadIdx.x / WARP * WARP_ROWS;
  gather_rows<WARP_ROWS, READ_ONCE>(to.rotary, first_row, &address, 0, count - first_row);
  gather_rows<WARP_ROWS, READ_ONCE>(to.latent, first_row, &address, WARP_ROWS, count - first_row);
  full.arrive_after_copies();
}

DEVICE void supply(const Params& p, Shared& shared, Share& share) {
  const int my_row = threadIdx.x / WARP * WARP_ROWS + lane() % WARP_ROWS;
  const bool rotary = lane() < WARP_ROWS;
  u32 turn = 0, item = 0;
  for_each_piece(p, share, [&](const Piece& piece, const Unit& unit, int steps) {
    const QueryRow row = unit.row(my_row);
    const char* const query = rotary ? row.in(p.q, p.q_batch_stride, p.q_row_stride, p.q_head_stride)
                                     : row.in(p.qv, p.qv_batch_stride, p.qv_row_stride, p.qv_head_stride);
    shared.query_pipe.wait_for_room(turn);
    gather_block<false>(shared.queries, query, unit.rows, shared.query_pipe.full(turn++));

    const int row_of_cache = cache_row(p, piece.request_index), end = piece.request.k_start + piece.keys.end;
    const auto look_up = [&](int first) { return page_of(p, row_of_cache, first + my_row, first + my_row < end); };
    int first = piece.request.k_start + piece.keys.begin;
    ROLLED for (int page = look_up(first); steps > 0; steps--, first += STEP_KEYS, item++) {
      const Pool pool = rotary ? keys_in(p, p.k) : values_in(p, p.v);
      const char* const key = pool.row(page, row_in_page(p, first + my_row), unit.kv_head);
      page = look_up(first + STEP_KEYS);  // before the copies, since a warp's loads return in order
      // There is no room for a third stage, so L2 stands in for it.
      if (PREFETCH && first + my_row < end) prefetch_into_l2(key, 2 * (rotary ? HEAD_DIM : HEAD_DIM_V));
      shared.key_pipe.wait_for_room(item);
      gather_block<READ_KEYS_ONCE>(shared.keys[item % STAGES], key, end - first, shared.key_pipe.full(item));
    }
  });
  wait_for_all_copies();
}
