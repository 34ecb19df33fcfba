// At its end, a CTA waits for the other splits of its requests, and their CTAs merge them together.
//
// A CTA stays for that only if the whole grid has started, since it could else hold the SM that another needs. Those
// that stay divide the rows. If none has, the last to arrive takes them all.
#pragma once
#include "common/merged_slices.cuh"
#include "common/scratch.cuh"
#include "ptx/atomics.cuh"
#include "sm90/narrow/shared.cuh"

// Three counts of CTAs in one word. The grid has one, and so has each request that is split.
class Attendance {
 public:
  static constexpr u32 ARRIVED = 1, STAYED = 1 << 10, DEPARTED = 1 << 20;

  DEVICE explicit Attendance(u32 word) : word_(word) {}
  DEVICE int count(u32 field) const { return word_ / field % STAYED; }

  // Of what a departure has read: the last one leaves the word clear for the next launch.
  DEVICE void clear_if_last(u32* word, int ctas) const {
    if (count(DEPARTED) == ctas - 1) *word = 0;
  }

 private:
  u32 word_;
};

class SplitMerge {
 public:
  DEVICE SplitMerge(const Params& p, PartialSplits& partial) : p_(p), partial_(partial) {
    if (p.stream_k && threadIdx.x == 0) add_relaxed(p.counters, Attendance::ARRIVED);
  }

  // The first warp is the usher. As a producer it is done early, and learns in good time whether the grid has started.
  DEVICE void run() const {
    const u32 of_grid = threadIdx.x == 0 ? fetch_add_relaxed(p_.counters, Attendance::DEPARTED) : 0;
    __syncthreads();
    const int count = uniform(partial_.count), warp = WARPS - 1 - uniform(threadIdx.x / WARP);
    if (warp == USHER) usher(count, of_grid);
    if (count == 0) return;
    // The warps divide the requests, and get ready while the usher waits.
    const Worker worker{warp & count - 1, warp >> count - 1, WARPS >> count - 1, warp != USHER};
    const int splits = uniform(partial_.splits[worker.which].ranges.size());
    // The way depends on the number of splits alone, so the bits never depend on who stayed.
    if (splits <= 4) merge<4, 2>(worker, 0);
    else merge<1, 9>(worker, (splits > 9) + (splits > 18) + (splits > 36));
  }

 private:
  static constexpr int USHER = WARPS - 1, SHARES_BARRIER = 8;

  // A warp, among those of this CTA that take one request.
  struct Worker {
    int which, rank, count;
    bool waits;
  };

  // A lane for each request waits for its other splits, and finds this CTA's share.
  DEVICE void usher(int count, u32 of_grid) const {
    const int ctas = gridDim.x * gridDim.y, which = lane() % 2;
    const Range ranges = partial_.splits[which].ranges;
    const int splits = ranges.size();
    u32* const word = p_.counters + 1 + ranges.begin * gridDim.x + blockIdx.x;
    const bool stays = Attendance(shuffle(of_grid, 0)).count(Attendance::ARRIVED) == ctas;
    if (lane() < count) {
      release_for_tickets();
      const u32 mine = Attendance::ARRIVED + stays * Attendance::STAYED, before = fetch_add_relaxed(word, mine);
      Attendance now(before + mine);
      const auto is_whole = [&] { return now.count(Attendance::ARRIVED) == splits; };
      if (stays && !is_whole()) spin_until([&] { return now = Attendance(load_relaxed(word)), is_whole(); });
      acquire_tickets();
      const int stayers = now.count(Attendance::STAYED);
      partial_.share[which] = Attendance(before).count(Attendance::STAYED);
      partial_.shares[which] = stays ? stayers : is_whole() && stayers == 0;
    }
    __syncwarp();
    if (count > 0) named_barrier_arrive(SHARES_BARRIER, THREADS);
    if (lane() == 0) Attendance(of_grid).clear_if_last(p_.counters, ctas);
    if (lane() < count) Attendance(fetch_add_relaxed(word, Attendance::DEPARTED)).clear_if_last(word, splits);
    __syncwarp();
  }

  // A thread takes SLICES slices of a row, and adjacent lanes may divide its splits. A task is a warp's part of a row.
  template <int SLICES, int AT_ONCE> DEVICE void merge(const Worker& worker, int log2_lanes) const {
    constexpr int STEP = HEAD_DIM_V / 4 / SLICES;
    const Split split = partial_.splits[worker.which];
    const QTile tile(p_, split, blockIdx.x);
    const int splits = uniform(split.ranges.size()), tasks = uniform(tile.rows) * STEP / WARP << log2_lanes;
    const LaneGroups groups{0, log2_lanes};
    const PartialRows partials(p_, split.ranges, blockIdx.x);
    if (worker.waits) named_barrier_sync(SHARES_BARRIER, THREADS);

    const int share = uniform(partial_.share[worker.which]), shares = uniform(partial_.shares[worker.which]);
    ROLLED for (int task = worker.rank * shares + share; shares > 0 && task < tasks; task += worker.count * shares) {
      const u32 place = task * WARP + lane() >> log2_lanes, row = place / STEP, slice = place % STEP;
      const MergedSlices<SLICES, AT_ONCE> merged(splits, groups, [&](int index, float4* slices) {
        return partials.at(index, row).read<SLICES>(slice, slices);
      });
      if (groups.mine() == 0) merged.template store<STEP>(p_, tile.row(row), slice);
      __syncwarp();
    }
  }

  const Params& p_;
  PartialSplits& partial_;
};
