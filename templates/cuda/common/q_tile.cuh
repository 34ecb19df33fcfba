// A request's query rows for one KV head are token x group size + head. A Q tile is up to TILE_ROWS of them.
#pragma once
#include "common/epilogue.cuh"
#include "common/stream_k.cuh"

class QTile {
 public:
  DEVICE QTile(const Params& p, const Split& split, int index)
      : p_(p), request_index_(split.request_index), q_start_(split.request.q_start) {
    kv_head = Divisor{u64(p.by_tiles_per_head)}.quotient(index);
    first_row_ = split.rows.begin + (index - kv_head * p.tiles_per_head) * TILE_ROWS;
    rows = min(split.rows.end - first_row_, TILE_ROWS);
  }

  int kv_head;
  int rows;  // 0 or less if the request is too short to need this tile

  // Rows past the last are copies of it.
  DEVICE QueryRow row(int index) const {
    const int flat = first_row_ + min(index, rows - 1), token = Divisor{u64(p_.by_group_size)}.quotient(flat);
    return {request_index_, token, q_start_ + token, (kv_head - token) * p_.group_size + flat, kv_head};
  }

  DEVICE Range tokens() const { return {row(0).token, row(TILE_ROWS).token + 1}; }

 private:
  const Params& p_;
  int request_index_, q_start_, first_row_;
};
