// Attention for a few queries a request, where reading the cache is all that takes time.
// docs/kernels.md explains the design.
//
// The grid is (units / teams, shares, 1 or requests). Within a piece, no warp waits for another.
#pragma once
#include "decode/merge.cuh"
#include "decode/warp.cuh"

extern "C" __global__ __launch_bounds__(WARPS* WARP, 1) void decode(const __grid_constant__ Params p) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  const int warp = uniform(threadIdx.x / WARP), team = warp & p.teams - 1, member = warp >> p.log2_teams;
  const int stride = (WARPS >> p.log2_teams) * STEP_KEYS;
  const bool in_cluster = !p.balances && gridDim.y > 1;

  if (in_cluster) arrive_at_cluster_relaxed();
  wait_for_predecessor();
  let_successor_start();

  Share share(p, shared.line_lengths);
  for (Piece piece; share.next(piece);) {
    const Unit unit = unit_of_team(p, piece, team);
    const int rows = uniform(unit.rows), first_key = piece.keys.begin + member * STEP_KEYS;
    // A row's arithmetic is the same in either width.
    if (UNIT_ROWS > 8 && rows > 8) {
      WarpAttention<UNIT_ROWS / 8>(p, piece, unit).run(shared.warps[warp], first_key, stride);
    } else if (rows > 0) WarpAttention<1>(p, piece, unit).run(shared.warps[warp], first_key, stride);
    if (in_cluster) return merge_piece(p, shared, piece, ClusterMeeting(p, shared));
    merge_piece(p, shared, piece, ScratchMeeting(p, piece.shares));
  }
}
