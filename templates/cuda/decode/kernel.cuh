// Attention for a few queries a request, where reading the cache is all that takes time.
// docs/kernels.md explains the design.
//
// It is built in two forms, with and without BALANCES, because a short request's time is mostly that of the
// instructions around the arithmetic. Within a piece, no warp waits for another.
#pragma once
#include "decode/merge.cuh"
#include "decode/warp.cuh"

// Fewer steps than these take a thread block less time than merging one more piece of so many rows takes.
DEVICE int least_steps(int rows) { return rows > 8 ? 32 : 16; }

// One warp takes the step `first_step` of a piece, and one in `every` from there on.
DEVICE void attend(const Params& p, WarpMemory& memory, const Piece& piece, int team, int first_step, int every) {
  const Unit unit = unit_of_team(p, piece, team);
  const int rows = uniform(unit.rows), first_key = piece.keys.begin + first_step * STEP_KEYS,
            stride = every * STEP_KEYS;
  // A row's arithmetic is the same in either width.
  if (UNIT_ROWS > 8 && rows > 8) WarpAttention<UNIT_ROWS / 8>(p, piece, unit).run(memory, first_key, stride);
  else if (rows > 0) WarpAttention<1>(p, piece, unit).run(memory, first_key, stride);
}

// A lone request needs no survey. The warps of as many thread blocks as its length pays for take its steps in turn.
DEVICE bool find_lone_piece(const Params& p, Piece& piece) {
  piece = Piece::whole(p, 0);
  piece.shares.end = min(ceil_div(piece.steps(), least_steps(p.scratch_rows)), gridDim.y);
  return is_served(p, piece.request) && blockIdx.y < piece.shares.end;
}

// The grid is (units / teams, shares).
DEVICE void serve_share(const Params& p, Shared& shared, int warp) {
  const bool lone = p.batch == 1;
  const int team = warp & teams(p) - 1, member = warp >> log2_teams(p), members = WARPS >> log2_teams(p);
  Share share(p);
  if (!lone) share.survey(shared.survey, [] { __syncthreads(); });
  for (Piece piece; lone ? find_lone_piece(p, piece) : share.next(piece);) {
    const int turns = lone ? piece.shares.end : 1, turn = lone ? blockIdx.y : 0;
    attend(p, shared.warps[warp], piece, team, member * turns + turn, members * turns);
    merge_in_scratch(p, shared, piece);
    if (lone) return;
  }
}

// The grid is (units, thread blocks of a cluster, requests). The cluster's warps take the request's steps in turn.
DEVICE void serve_request(const Params& p, Shared& shared, int warp) {
  const Piece piece = Piece::whole(p, blockIdx.z);
  if (!is_served(p, piece.request)) return;
  attend(p, shared.warps[warp], piece, 0, warp * gridDim.y + blockIdx.y, WARPS * gridDim.y);
  if (is_cluster()) ClusterMeeting(p, shared.inbox).merge(shared, piece);
  else merge_in_scratch(p, shared, piece);
}

extern "C" __global__ __launch_bounds__(WARPS* WARP, 1) void decode(const __grid_constant__ Params p) {
  extern __shared__ Shared memory[];
  const int warp = uniform(threadIdx.x / WARP);
  if (is_cluster()) ClusterMeeting(p, memory[0].inbox).open();
  fetch_parameters(p);
  wait_for_predecessor();
  let_successor_start();
  if constexpr (BALANCES) serve_share(p, memory[0], warp);
  else serve_request(p, memory[0], warp);
}
