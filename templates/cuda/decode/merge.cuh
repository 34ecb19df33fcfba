// Merges a piece's results: first those of a team's warps, then those of the request's pieces.
#pragma once
#include "decode/shared.cuh"
#include "ptx/cluster.cuh"
#include "ptx/copy.cuh"

constexpr int SLICES = HEAD_DIM_V / 4;

// Calls `visit(team, unit, row, slice)` for each four columns of the thread block's rows, spread over its threads.
template <class Visit> DEVICE void for_each_slice(const Params& p, const Piece& piece, Visit visit) {
  const int rows = uniform(min(piece.request.q_length * p.group_size, UNIT_ROWS));
  ROLLED for (u32 first = 0; first < rows * p.teams * SLICES; first += WARPS * WARP) {
    const u32 item = first + threadIdx.x;
    const int team = item / SLICES & p.teams - 1, row = item / SLICES >> p.log2_teams;
    const Unit unit = unit_of_team(p, piece, team);
    if (row < unit.rows) visit(team, unit, row, item % SLICES);
    __syncwarp();
  }
}

// The pieces are one cluster's thread blocks, which own the rows in turn.
class ClusterMeeting {
 public:
  DEVICE ClusterMeeting(const Params& p, Shared& shared) : p_(p), shared_(shared) {}

  DEVICE void open() const { wait_for_cluster(); }  // all have started, so their shared memory exists
  DEVICE PartialRow& place(int, int row) const { return in_thread_block(inbox(row)[blockIdx.y], row - turn_of(row)); }

  DEVICE bool gather() const {
    arrive_at_cluster();
    wait_for_cluster();
    return true;
  }

  DEVICE void finish(int, const Unit& unit, int row, int slice) const {
    if (row - turn_of(row) != blockIdx.y) return;
    store_result(p_, unit.row(row), slice,
                 PartialSlice::merged<MOST_IN_CLUSTER>(inbox(row), sizeof(PartialRow), gridDim.y, slice));
  }

 private:
  DEVICE int turn_of(int row) const { return Divisor{u64(p_.by_shares)}.quotient(row) * gridDim.y; }
  DEVICE PartialRow* inbox(int row) const { return shared_.inbox + turn_of(row); }

  const Params& p_;
  Shared& shared_;
};

// The pieces meet in global memory, and the last to arrive does the work.
class ScratchMeeting {
 public:
  DEVICE ScratchMeeting(const Params& p, Range shares) : p_(p), shares_(shares) {}

  DEVICE void open() const {}
  DEVICE PartialRow& place(int team, int row) const { return of_share(blockIdx.y, team, row); }

  // Counter 0 is the prefill kernel's.
  DEVICE bool gather() const {
    __syncthreads();  // thread 0 vouches for the whole thread block's rows
    if (count() == 1) return false;
    u32* const counter = p_.counters + 1 + shares_.begin * gridDim.x + blockIdx.x;
    return uniform(__syncthreads_or(threadIdx.x == 0 && arrives_last(counter, count())));
  }

  DEVICE void finish(int team, const Unit& unit, int row, int slice) const {
    store_result(p_, unit.row(row), slice, merged_pieces<8>(p_, shares_, blockIdx.x * p_.teams + team, row, slice));
  }

 private:
  DEVICE int count() const { return shares_.end - shares_.begin; }
  DEVICE PartialRow& of_share(int share, int team, int row) const {
    return partial_row(p_, shares_, share, blockIdx.x * p_.teams + team, row);
  }

  const Params& p_;
  const Range shares_;
};

// Ends with a barrier after its last read of the warps' memory.
template <class Meeting>
DEVICE void merge_piece(const Params& p, Shared& shared, const Piece& piece, const Meeting& meeting) {
  __syncthreads();
  meeting.open();
  for_each_slice(p, piece, [&](int team, const Unit& unit, int row, int slice) {
    const PartialRow* const first = &shared.warps[team].results[row];
    const PartialSlice merged =
        PartialSlice::merged<WARPS>(first, p.teams * sizeof(WarpMemory), WARPS >> p.log2_teams, slice);
    if (piece.shares.end - piece.shares.begin == 1) store_result(p, unit.row(row), slice, merged);
    else merged.store(meeting.place(team, row), slice);
  });
  if (!meeting.gather()) return;
  for_each_slice(p, piece,
                 [&](int team, const Unit& unit, int row, int slice) { meeting.finish(team, unit, row, slice); });
}
