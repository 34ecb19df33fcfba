// Merges a piece's results: those of a team's warps in shared memory, then those of a request's pieces in scratch.
#pragma once
#include "decode/shared.cuh"
#include "ptx/copy.cuh"

// Calls `visit(team, unit, row, slice)` for each four columns of the thread block's rows, spread over its threads.
template <class Visit> DEVICE void for_each_slice(const Params& p, const Piece& piece, Visit visit) {
  constexpr int SLICES = HEAD_DIM_V / 4;
  const int rows = min(piece.request.q_length * p.group_size, UNIT_ROWS);
  ROLLED for (u32 item = threadIdx.x; item < rows * p.teams * SLICES; item += WARPS * WARP) {
    const int team = item / SLICES & p.teams - 1, row = item / SLICES >> p.log2_teams;
    const Unit unit = unit_of_team(p, piece, team);
    if (row < unit.rows) visit(team, unit, row, item % SLICES);
  }
}

DEVICE void merge_piece(const Params& p, Shared& shared, const Piece& piece) {
  const int pieces = piece.shares.end - piece.shares.begin;
  const auto in_scratch = [&](int share, int team, int row) -> PartialRow& {
    return partial_row(p, piece.shares, share, blockIdx.x * p.teams + team, row);
  };

  __syncthreads();
  for_each_slice(p, piece, [&](int team, const Unit& unit, int row, int slice) {
    const auto of_member = [&](int member) -> const PartialRow& { return shared.warps[member * p.teams + team].results[row]; };
    const PartialSlice merged = PartialSlice::merged<WARPS>(WARPS >> p.log2_teams, slice, of_member);
    if (pieces == 1) store_result(p, unit.row(row), slice, merged);
    else merged.store(in_scratch(this_share(), team, row), slice);
  });
  __syncthreads();  // the rings are free again, and thread 0 can vouch for the whole block's scratch
  if (pieces == 1) return;

  // Counter 0 is the prefill kernel's.
  u32* const counter = p.counters + 1 + piece.shares.begin * gridDim.x + blockIdx.x;
  if (!__syncthreads_or(threadIdx.x == 0 && arrives_last(counter, pieces))) return;
  for_each_slice(p, piece, [&](int team, const Unit& unit, int row, int slice) {
    const auto of_piece = [&](int i) -> const PartialRow& { return in_scratch(piece.shares.begin + i, team, row); };
    store_result(p, unit.row(row), slice, PartialSlice::merged<16>(pieces, slice, of_piece));
  });
}
