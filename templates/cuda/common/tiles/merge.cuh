// Once the tiles have run out, the consumers of the CTAs that had splits merge them together.
#pragma once
#include "common/merged_slices.cuh"
#include "common/tiles/partial_tile.cuh"
#include "ptx/atomics.cuh"

DEVICE void sync_consumers() {
  if constexpr (CLUSTER_CTAS > 1) sync_cluster();
  else if constexpr (HOPPER) named_barrier_sync(1 + 2 * CONSUMERS, CONSUMERS * WARPGROUP);
  else __syncthreads();
}

// This cannot hang, however few CTAs run at a time. Ours has found no tile left, so each split has been claimed by a
// CTA that is running, and that counts it before it waits. Each is counted again on the way out, which clears the
// count.
DEVICE void wait_for_splits(const Params& p, const Splitting& splitting, bool is_leader) {
  // The first is the scheduler's. On Hopper the next are those of the decode kernel, which may run beside this one.
  u32* const counter = p.counters + 1 + (HOPPER ? gridDim.x : 0);
  sync_consumers();
  if (is_leader) {
    add_release(counter, splitting.claimed_here);
    wait_for_count(counter, splitting.splits);
    ROLLED for (int i = 0; i < splitting.claimed_here; i++) increment_relaxed(counter, 2 * splitting.splits);
  }
  __syncwarp();
  sync_consumers();
}

// A thread has four slices of four splits in flight, and more splits go to further lanes. So a warp's task has eight
// rows and one group of splits, or four rows and two groups, and so on.
class RowMerge {
 public:
  DEVICE explicit RowMerge(int splits)
      : splits_(splits), log2_rows_((splits < 2 * AT_ONCE) + (splits < 4 * AT_ONCE) + (splits < 8 * AT_ONCE)) {}

  DEVICE int tasks(Range rows) const { return ((rows.size() - 1 >> log2_rows_) + 1) * COLUMN_GROUPS; }

  DEVICE void run(const Params& p, const Tile& tile, const PartialTile* partials, Range rows, u32 task) const {
    const int wanted_row = rows.begin + (task / COLUMN_GROUPS << log2_rows_) + (lane() / 4 & low_bits(log2_rows_));
    const int row = min(wanted_row, rows.end - 1), first_slice = task % COLUMN_GROUPS * 4 * SLICES + lane() % 4;
    const LaneGroups groups{2 + log2_rows_, 3 - log2_rows_};
    const MergedSlices<SLICES, AT_ONCE> merged(splits_, groups, [&](int split, float4* slices) {
      UNROLL for (int n = 0; n < SLICES; n++) slices[n] = partials[split].slice(row, first_slice, n);
      return partials[split].max_and_sum[row];
    });
    if (groups.mine() > 0 || wanted_row > row || is_spare(row)) return;
    const int token = tile.token_in(row);
    const QueryRow query{tile.request_index, token, tile.request.q_start + token, tile.head_in(row), tile.kv_head};
    merged.store<4>(p, query, first_slice);
  }

 private:
  static constexpr int SLICES = 4, AT_ONCE = 4, COLUMN_GROUPS = ceil_div(OUTPUT_COLUMNS, 16 * SLICES);

  const int splits_, log2_rows_;
};

// The clusters that had the splits of one tile take its rows round-robin. So each reads as much as it wrote, however
// many splits there are, and knows the tile before the others have ended. `thread` counts among its consumers.
DEVICE void merge_splits(const Params& p, const Splitting& splitting, u32 thread) {
  constexpr int WARPS = CLUSTER_CTAS * CONSUMERS * WARPGROUP / WARP;
  int split_id = uniform(splitting.last_claimed);
  ROLLED for (int left = uniform(splitting.claimed_here); left > 0; left--) {
    const PartialTile* const own = &partial_tile(p, split_id);
    const Tile tile = own->tile;
    const int split = uniform(own->split), splits = uniform(own->splits);
    const Range rows = {uniform(tile.rows_before(0)), uniform(tile.rows_before(tile.request.q_length))};
    const RowMerge merge(splits);
    if (split_id == uniform(splitting.last_claimed)) wait_for_splits(p, splitting, thread == 0);
    ROLLED for (int task = uniform(thread / WARP) * splits + split; task < merge.tasks(rows); task += WARPS * splits) {
      merge.run(p, tile, own - split, rows, task);
      __syncwarp();
    }
    split_id = uniform(own->claimed_before);
  }
}
