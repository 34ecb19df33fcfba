// A request's query rows for one KV head are token x group size + head. A unit is up to UNIT_ROWS of them.
#pragma once
#include "common/epilogue.cuh"
#include "common/stream_k.cuh"

class Unit {
 public:
  DEVICE Unit(const Params& p, const Piece& piece, int index)
      : p_(p), request_index_(piece.request_index), q_start_(piece.request.q_start) {
    kv_head = Divisor{u64(p.by_units_a_head)}.quotient(index);
    first_row_ = piece.rows.begin + (index - kv_head * p.units_a_head) * UNIT_ROWS;
    rows = min(piece.rows.end - first_row_, UNIT_ROWS);
  }

  int kv_head;
  int rows;  // 0 or less if the request is too short to need this unit

  // Rows past the last are copies of it.
  DEVICE QueryRow row(int index) const {
    const int flat = first_row_ + min(index, rows - 1), token = Divisor{u64(p_.by_group_size)}.quotient(flat);
    return {request_index_, token, q_start_ + token, (kv_head - token) * p_.group_size + flat, kv_head};
  }

  DEVICE Range tokens() const { return {row(0).token, row(UNIT_ROWS).token + 1}; }

 private:
  const Params& p_;
  int request_index_, q_start_, first_row_;
};
