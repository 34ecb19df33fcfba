// Once the tiles have run out, the consumers of the CTAs that had splits merge them together.
#pragma once
#include "common/epilogue.cuh"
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

// This code runs once, so its length is its time. A thread has four slices of four splits in flight, and more splits go
// to further lanes: a warp has eight rows and one group of splits, or four rows and two groups, and so on.
class RowMerge {
 public:
  static constexpr int SLICES = 4, AT_ONCE = 4, COLUMN_GROUPS = ceil_div(OUTPUT_COLUMNS, 16 * SLICES);

  DEVICE explicit RowMerge(int splits)
      : splits_(splits), log2_rows_((splits < 2 * AT_ONCE) + (splits < 4 * AT_ONCE) + (splits < 8 * AT_ONCE)) {}

  // Each is a warp's.
  DEVICE int tasks(Range rows) const { return ((rows.end - rows.begin - 1 >> log2_rows_) + 1) * COLUMN_GROUPS; }

  // The order is fixed, so the bits never depend on timing.
  DEVICE void run(const Params& p, const Tile& tile, const PartialTile* partials, Range rows, u32 task) const {
    const int wanted_row = rows.begin + (task / COLUMN_GROUPS << log2_rows_) + (lane() / 4 & low_bits(log2_rows_));
    const int row = min(wanted_row, rows.end - 1), group = lane() / 4 >> log2_rows_;
    const int first_slice = task % COLUMN_GROUPS * 4 * SLICES + lane() % 4;
    float4 output[SLICES] = {};
    float row_max = INITIAL_MAX, row_sum = 0;
    ROLLED for (int first = 0; first < splits_; first += AT_ONCE * 8 >> log2_rows_) {
      float4 parts[AT_ONCE][SLICES];
      float2 stats[AT_ONCE];
      float new_max = row_max;
      UNROLL for (int i = 0; i < AT_ONCE; i++) {
        const int split = first + AT_ONCE * group + i;
        const PartialTile& partial = partials[min(split, splits_ - 1)];
        stats[i] = partial.max_and_sum[row];
        UNROLL for (int n = 0; n < SLICES; n++) parts[i][n] = partial.slice(row, first_slice, n);
        if (split >= splits_) stats[i].x = minus_infinity();  // a branch would delay the loads
        new_max = fmaxf(new_max, stats[i].x);
      }
      across_groups([&](int bit) { new_max = fmaxf(new_max, __shfl_xor_sync(ALL_LANES, new_max, bit)); });
      const float rescale = exp2_approx(row_max - new_max);
      row_max = new_max, row_sum *= rescale;
      UNROLL for (float4& total : output)
          total = {total.x * rescale, total.y * rescale, total.z * rescale, total.w * rescale};
      UNROLL for (int i = 0; i < AT_ONCE; i++) {
        const float weight = exp2_approx(stats[i].x - row_max);
        row_sum = fmaf(weight, stats[i].y, row_sum);
        UNROLL for (int n = 0; n < SLICES; n++) add_scaled(output[n], weight, parts[i][n]);
      }
    }
    across_groups([&](int bit) {
      const auto add = [&](float& x) { x += __shfl_xor_sync(ALL_LANES, x, bit); };
      add(row_sum);
      UNROLL for (float4& total : output) add(total.x), add(total.y), add(total.z), add(total.w);
    });
    if (group > 0 || wanted_row > row || is_spare(row)) return;
    const int token = tile.token_in(row);
    const RowEpilogue epilogue(
        p, {tile.request_index, token, tile.request.q_start + token, tile.head_in(row), tile.kv_head});
    UNROLL for (int n = 0; n < SLICES; n++) {
      const int slice = first_slice + 4 * n;
      if (HEAD_DIM_V % (16 * SLICES) == 0 || slice < HEAD_DIM_V / 4)
        epilogue.store(p, slice, {output[n], row_max, row_sum});
    }
  }

 private:
  template <class F> DEVICE void across_groups(F f) const {
    ROLLED for (int bit = 4 << log2_rows_; bit < WARP; bit *= 2) f(bit);
  }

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
