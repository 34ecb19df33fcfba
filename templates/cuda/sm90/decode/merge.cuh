// Merges a piece's results: first those of a team's warps, then those of the request's thread blocks.
#pragma once
#include "ptx/atomics.cuh"
#include "sm90/decode/shared.cuh"

constexpr int SLICES = HEAD_DIM_V / 4;

// Calls `visit(team, unit, row, slice)` for each four columns of the thread block's rows, spread over its threads.
template <class Visit> DEVICE void for_each_slice(const Params& p, const Piece& piece, Visit visit) {
  const int rows = uniform(min(piece.rows.end - piece.rows.begin, UNIT_ROWS));
  ROLLED for (u32 first = 0; first < rows * teams(p) * SLICES; first += THREADS) {
    const u32 item = first + threadIdx.x;
    const int team = item / SLICES & teams(p) - 1, row = item / SLICES >> log2_teams(p);
    const Unit unit = unit_of_team(p, piece, team);
    if (row < unit.rows) visit(team, unit, row, item % SLICES);
    __syncwarp();
  }
}

// Each size of team has code of its own, which takes half the instructions of a loop.
template <int TEAMS = 1> DEVICE PartialSlice merged_warps(const Params& p, const PartialRow& first, int slice) {
  constexpr int MEMBERS = WARPS / TEAMS;
  if constexpr (BALANCES && MEMBERS > 1) {
    if (teams(p) > TEAMS) return merged_warps<2 * TEAMS>(p, first, slice);
  }
  return PartialSlice::merged<MEMBERS>(&first, TEAMS * sizeof(WarpMemory), MEMBERS, slice);
}

// The pieces meet in global memory, and the last to arrive does the work.
// Ends with a barrier after its last read of the warps' memory.
DEVICE void merge_in_scratch(const Params& p, Shared& shared, const Piece& piece) {
  const int count = BALANCES ? piece.shares.end - piece.shares.begin : 1, first_unit = blockIdx.x * teams(p);
  __syncthreads();
  for_each_slice(p, piece, [&](int team, const Unit& unit, int row, int slice) {
    const PartialSlice merged = merged_warps(p, shared.warps[team].results[row], slice);
    if (count == 1) store_result(p, unit.row(row), slice, merged);
    else merged.store(partial_row(p, piece.shares, blockIdx.y, first_unit + team, row), slice);
  });
  __syncthreads();  // thread 0 vouches for the whole thread block's rows
  if (count == 1) return;
  u32* const counter = p.counters + 1 + piece.shares.begin * gridDim.x + blockIdx.x;  // 0 is the prefill kernel's
  if (!uniform(__syncthreads_or(threadIdx.x == 0 && arrives_last(counter, count)))) return;
  for_each_slice(p, piece, [&](int team, const Unit& unit, int row, int slice) {
    store_result(p, unit.row(row), slice, merged_pieces<8>(p, piece.shares, first_unit + team, row, slice));
  });
}
