// Attention for a few queries a request, where reading the cache is all that takes time.
// docs/kernels.md explains the design.
//
// It is built in two forms, with and without BALANCES, because a short request's time is mostly that of the
// instructions around the arithmetic. Within a piece, no warp waits for another.
#pragma once
#include "sm90/decode/mailboxes.cuh"
#include "sm90/decode/mainloop.cuh"

// Fewer steps than these take a thread block less time than merging one more piece of so many rows takes.
DEVICE int least_steps(int rows) { return rows > 8 ? 32 : 16; }

// One warp takes the step `first_step` of a piece, and one in `every` from there on.
template <class Action> DEVICE void attend(const Params& p, WarpMemory& memory, const Piece& piece, int team,
                                           int first_step, int every, Action while_waiting) {
  const Unit unit = unit_of_team(p, piece, team);
  const int rows = uniform(unit.rows), first_key = piece.keys.begin + first_step * STEP_KEYS,
            stride = every * STEP_KEYS;
  // A row's arithmetic is the same in either width.
  if (UNIT_ROWS > 8 && rows > 8) {
    WarpAttention<UNIT_ROWS / 8>(p, piece, unit).run(memory, first_key, stride, while_waiting);
  } else if (rows > 0) {
    WarpAttention<1>(p, piece, unit).run(memory, first_key, stride, while_waiting);
  }
}

// A lone request needs no survey, nor does one that has thread blocks of its own. Their warps take its steps in turn.
DEVICE bool find_own_piece(const Params& p, Piece& piece) {
  piece = Piece::whole(p, BALANCES ? 0 : blockIdx.z);
  piece.shares.end = BALANCES ? min(ceil_div(piece.steps(), least_steps(p.scratch_rows)), gridDim.y) : gridDim.y;
  if constexpr (BALANCES) return is_served(p, piece.request) && blockIdx.y < piece.shares.end;
  if (!is_served(p, piece.request)) piece.rows.end = piece.request.q_length = 0;  // its tickets must still be drawn
  return true;
}

// The lengths say where a warp's first keys lie, but a guess brings their pages' numbers into L1 a round trip sooner.
DEVICE int prefetch_pages(const Params& p, int warp) {
  const int slot = ((lane() * WARPS + warp) * gridDim.y + blockIdx.y) * STEP_KEYS;
  return page_of(p, blockIdx.z, slot, lane() <= STAGES && slot < p.k_rows && !p.cache_batch_idx);
}

// With BALANCES the grid is (units / teams, shares), and otherwise (units, pieces, requests).
extern "C" __global__ __launch_bounds__(THREADS, 1) void decode(const __grid_constant__ Params p) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  const int warp = uniform(threadIdx.x / WARP);
  const int team = warp & teams(p) - 1, member = warp >> log2_teams(p), members = WARPS >> log2_teams(p);
  const bool surveys = BALANCES && p.batch > 1, mails = !BALANCES && gridDim.y > 1;
  fetch_parameters(p);
  Mailboxes mailboxes(p);
  wait_for_predecessor();
  let_successor_start();

  Share share(p);
  if (surveys) share.survey(shared.survey, [] { __syncthreads(); });
  const int guessed_page = surveys ? 0 : prefetch_pages(p, warp);
  if (mails && warp == WARPS - 1) mailboxes.open();
  ExtraRows extra_rows;
  Piece piece;
  ROLLED for (bool own = !surveys;
              own ? find_own_piece(p, piece) : extra_rows.next(p, piece) || (surveys && share.next(piece));
              own = false) {
    if (own) shared.unread[threadIdx.x] = guessed_page;  // or ptxas would drop its load
    const int turns = own ? piece.shares.end : 1, turn = own ? blockIdx.y : 0;
    attend(p, shared.warps[warp], piece, team, member * turns + turn, members * turns, [&](const Unit& unit) {
      if (mails) mailboxes.prepare(unit);
    });
    if (mails && own) mailboxes.merge(shared, piece);
    else merge_in_scratch(p, shared, piece);
    extra_rows.follow(p, piece);
  }
}
