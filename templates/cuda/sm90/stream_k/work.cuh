// The work of MLA, sparse attention and drafts: a CTA has one Q tile of each request in its range of the stream-K
// partition.
//
// With `p.stream_k` the grid is (Q tiles, work ranges), and merge.cuh finishes the requests that are split. Otherwise
// it is (Q tiles, 1, requests), and with indices a CTA may take several requests.
#pragma once
#include "common/scratch.cuh"
#include "sm90/warpgroups.cuh"

// A split in which this CTA's Q tile has rows.
struct WorkTile {
  Split split;
  int blocks;  // 0 says that there is no more work

  DEVICE int block_count() const { return blocks; }
  DEVICE const Request& request() const { return split.request; }
  DEVICE int request_index() const { return split.request_index; }
  DEVICE Range keys() const { return split.keys; }
  DEVICE int cache_row(const Params& p) const { return ::cache_row(p, split.request_index); }
  DEVICE QTile tile(const Params& p) const { return QTile(p, split, blockIdx.x); }
  DEVICE bool is_split() const { return split.is_partial(); }

  // The whole warp calls it, for the row `row` of the Q tile.
  template <int FIRST, int COUNT> DEVICE void store_partial(const Params& p, int row, const float* fragment) const {
    const int rows = uniform(tile(p).rows);
    if (rows > WGMMA_ROWS / 2) partial(p, row).store_slices_if<FIRST, COUNT>(row < rows, fragment);
    else if (row < rows) partial(p, row).store_pairs<FIRST, COUNT>(fragment);
    __syncwarp();
  }
  DEVICE void store_max_and_sum(const Params& p, int half, float row_max, float row_sum) const {
    partial(p, fragment_row(half)).max_and_sum = {row_max, row_sum};
  }

  // Tells the merge kernel where the request's splits are.
  DEVICE void finish(const Params& p) const {
    const bool is_first = blockIdx.x == 0 && blockIdx.y == split.ranges.begin && split.rows.begin == 0;
    if (p.stream_k && is_first && threadIdx.x % WARPGROUP == 0)
      ranges_of_requests(p)[split.request_index] = split.ranges;
  }

  DEVICE PartialRow& partial(const Params& p, int row) const {
    return partial_row(p, split.ranges, blockIdx.y, blockIdx.x, row);
  }
};

// All four warps of the CTA's first warpgroup use this together.
class Scheduler {
 public:
  struct Memory {
    int partition[WARPS_PER_GROUP][WARP];

    DEVICE void init() {}
  };

  DEVICE Scheduler(const Params& p, Memory& memory) : range_(p) {
    if (p.stream_k) {
      const bool leaves_room = range_.partition(memory.partition, [] { sync_warpgroup(); });
      if (leaves_room) pdl_launch_dependents();  // for the merge: see `start_kernel`
    } else if (INDICES) {
      range_.take_every(blockIdx.z, gridDim.z);
    } else {
      range_.take_whole(blockIdx.z);
    }
  }

  DEVICE void look_ahead(const Params&) {}

  // Also leaves it in `slot`, for the other warpgroups.
  DEVICE WorkTile next(const Params& p, Memory&, u32, WorkTile& slot) {
    const WorkTile work = find(p);
    if (threadIdx.x == 0) slot = work;
    __syncwarp();
    return work;
  }

  // For a producer warpgroup of its own, which hands its work tiles on through `shared.work_pipe`.
  template <class Shared> DEVICE WorkTile publish_next(const Params& p, Shared& shared, u32 iter) {
    shared.work_pipe.wait_empty(iter);
    sync_warpgroup();  // a warp that was still waiting could miss the phase
    const WorkTile work = next(p, shared.scheduler, iter, shared.work(iter));
    shared.work_pipe.full(iter).arrive_if(threadIdx.x == 0);
    return work;
  }

  DEVICE static void start_kernel(const Params& p) {
    fetch_parameters(p);
    pdl_wait();
    // Started now, the merge kernel's CTAs would crowd onto the few SMs that have no work, and a long merge would
    // crawl.
    if (gridDim.y < 16 * p.batch) pdl_launch_dependents();
  }
  DEVICE static void end_kernel(const Params&, const Memory&) {}

 private:
  DEVICE WorkTile find(const Params& p) {
    for (WorkTile work; (!INDICES && extra_rows_.next(p, work.split)) || range_.next(work.split);) {
      if constexpr (!INDICES) extra_rows_.follow(p, work.split);
      const QTile tile = work.tile(p);
      if (uniform(tile.rows) <= 0) continue;
      work.split.keys.end = min(work.split.keys.end, work.split.request.keys_seen_by_any(p, tile.tokens()).end);
      work.blocks = uniform(work.split.blocks());
      return work;
    }
    return {};
  }

  WorkRange range_;
  ExtraRows extra_rows_;
};
