// Attention for a few queries a request, where reading the cache is all that takes time. docs/kernels.md explains the design.
//
// The grid is (units / teams, shares). Within a piece, no warp waits for another.
#pragma once
#include "decode/merge.cuh"
#include "decode/warp.cuh"

extern "C" __global__ __launch_bounds__(WARPS * WARP, 1) void decode(const __grid_constant__ Params p) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  const int warp = threadIdx.x / WARP, team = warp & p.teams - 1, member = warp >> p.log2_teams;
  const int stride = (WARPS >> p.log2_teams) * STEP_KEYS;

  wait_for_predecessor();
  let_successor_start();

  Share share(p, shared.line_lengths);
  for (Piece piece; share.next(piece);) {
    const Unit unit = unit_of_team(p, piece, team);
    const int first_key = piece.keys.begin + member * STEP_KEYS;
    // A row's arithmetic is the same in either width.
    if (UNIT_ROWS > 8 && unit.rows > 8) WarpAttention<UNIT_ROWS / 8>(p, piece, unit).run(shared.warps[warp], first_key, stride);
    else if (unit.rows > 0) WarpAttention<1>(p, piece, unit).run(shared.warps[warp], first_key, stride);
    merge_piece(p, shared, piece);
  }
}
