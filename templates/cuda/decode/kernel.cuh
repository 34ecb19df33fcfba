// Attention for a few queries a request, where reading the cache is all that takes time.
// docs/kernels.md explains the design.
//
// It is built in two forms, with and without BALANCES, because a short request's time is mostly that of the
// instructions around the arithmetic. Within a piece, no warp waits for another.
#pragma once
#include "decode/merge.cuh"
#include "decode/warp.cuh"

// Fewer steps than these take a thread block less time than merging one more piece takes.
constexpr int LEAST_STEPS = 16;

DEVICE void attend(const Params& p, WarpMemory& memory, const Piece& piece, int team, int first_step, int stride) {
  const Unit unit = unit_of_team(p, piece, team);
  const int rows = uniform(unit.rows), first_key = piece.keys.begin + first_step * STEP_KEYS;
  // A row's arithmetic is the same in either width.
  if (UNIT_ROWS > 8 && rows > 8)
    WarpAttention<UNIT_ROWS / 8>(p, piece, unit).run(memory, first_key, stride * STEP_KEYS);
  else if (rows > 0) WarpAttention<1>(p, piece, unit).run(memory, first_key, stride * STEP_KEYS);
}

// The grid is (units / teams, shares).
DEVICE void serve_share(const Params& p, Shared& shared, int warp) {
  Share share(p);
  share.survey(shared.survey, [] { __syncthreads(); });
  for (Piece piece; share.next(piece);) {
    attend(p, shared.warps[warp], piece, warp & teams(p) - 1, warp >> log2_teams(p), WARPS >> log2_teams(p));
    merge_in_scratch(p, shared, piece);
  }
}

// The grid is (units, thread blocks for each, requests). Their warps take the request's steps in turn.
DEVICE void serve_request(const Params& p, Shared& shared, int warp) {
  Piece piece = Piece::whole(p, blockIdx.z);
  // A lone request may have more thread blocks than a cluster holds. It uses those that its length pays for.
  piece.shares.end = is_cluster(p) ? gridDim.y : min(ceil_div(piece.steps(), LEAST_STEPS), gridDim.y);
  if (!is_served(p, piece.request) || blockIdx.y >= piece.shares.end) return;
  attend(p, shared.warps[warp], piece, 0, warp * piece.shares.end + blockIdx.y, WARPS * piece.shares.end);
  if (is_cluster(p)) ClusterMeeting(p, shared.inbox).merge(shared, piece);
  else merge_in_scratch(p, shared, piece);
}

extern "C" __global__ __launch_bounds__(WARPS* WARP, 1) void decode(const __grid_constant__ Params p) {
  extern __shared__ Shared memory[];
  const int warp = uniform(threadIdx.x / WARP);
  if (is_cluster(p)) ClusterMeeting(p, memory[0].inbox).open();
  fetch_parameters(p);
  wait_for_predecessor();
  let_successor_start();
  if constexpr (BALANCES) serve_share(p, memory[0], warp);
  else serve_request(p, memory[0], warp);
}
