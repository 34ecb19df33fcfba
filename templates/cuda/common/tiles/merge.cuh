// Once the tiles have run out, the consumers of all CTAs merge the splits together.
#pragma once
#include "common/epilogue.cuh"
#include "common/tiles/partial_tile.cuh"
#include "ptx/atomics.cuh"

// This cannot hang, however few CTAs run at a time. Ours has found no tile left, so each split has been claimed by a
// CTA that is running, and that counts it before it waits.
DEVICE void wait_for_splits(const Params& p, const Splitting& splitting, bool is_leader) {
  const auto sync_consumers = [] {
    if constexpr (CLUSTER_CTAS > 1) sync_cluster();
    else if constexpr (HOPPER) named_barrier_sync(1 + 2 * CONSUMERS, CONSUMERS * WARPGROUP);
    else __syncthreads();
  };
  // The first is the scheduler's. On Hopper the next are those of the decode kernel, which may run beside this one.
  u32* const counter = p.counters + 1 + (HOPPER ? gridDim.x : 0);
  sync_consumers();
  if (is_leader) {
    add_release(counter, splitting.claimed_here);
    wait_for_count(counter, splitting.splits);
    increment_relaxed(counter, splitting.splits + cluster_count());
  }
  __syncwarp();
  sync_consumers();
}

// A thread has this many loads in flight: eight slices of two splits, four of four, and so on. The same code serves all
// those shapes, since code of its own for each would add a tenth to the time of compiling.
constexpr int LOADS = 16;

// One thread's part of a row: `slices` slices, 16 columns apart. The order is fixed, so the bits never depend on
// timing.
DEVICE void merge_row(const Params& p, const PartialTile* partials, int splits, int row, int first_slice,
                      int log2_slices) {
  const Tile tile = partials->tile;
  const int slices = 1 << log2_slices;
  __builtin_assume(splits > 0);  // or all the totals would hold their registers during the loads
  PartialSlice totals[LOADS / 2];
  ROLLED for (int first = 0; first < splits; first += LOADS) {  // more than once only for a single slice
    const PartialSlice earlier = totals[0];
    PartialSlice parts[LOADS];
    float row_max = earlier.row_max;
    UNROLL for (int i = 0; i < LOADS; i++) {
      const int split = first + (i >> log2_slices), slice = first_slice + 4 * (i & slices - 1);
      parts[i] = partials[min(split, splits - 1)].read(row, min(slice, OUTPUT_COLUMNS / 4 - 1));
      if (split >= splits) parts[i].row_max = minus_infinity();  // a branch around `add` would delay the load
      row_max = fmaxf(row_max, parts[i].row_max);
    }
    UNROLL for (PartialSlice& total : totals) total = {{}, row_max, 0};
    UNROLL for (int i = 0; i < LOADS; i++) totals[i % (LOADS / 2)].add(parts[i]);
    UNROLL for (int half = LOADS / 4; half > 0; half /= 2) {
      if (slices <= half) UNROLL for (int i = 0; i < half; i++) totals[i].add(totals[i + half]);
    }
    totals[0].add(earlier);
  }
  const int token = tile.token_in(row), head = tile.head_in(row);
  if (token < 0 || token >= tile.request.q_length || is_spare(row)) return;
  const RowEpilogue epilogue(p, {tile.request_index, token, tile.request.q_start + token, head, tile.kv_head});
  UNROLL for (int i = 0; i < LOADS / 2; i++) {
    const int slice = first_slice + 4 * i;
    if (i < slices && slice < HEAD_DIM_V / 4) {
      epilogue.store(p, slice, {totals[i].output, totals[0].row_max, totals[0].row_sum});
    }
  }
}

// A split's place among those of its tile, and their number. For the tail's, that takes no round trip.
DEVICE int2 place_of(const Params& p, const Splitting& splitting, u32 split_id) {
  if (const u32 each = uniform(splitting.tail_splits)) return {int(split_id % each), int(each)};
  return {partial_tile(p, split_id).split, partial_tile(p, split_id).splits};
}

// Each split has a cluster, and those of one tile take its rows round-robin, eight to a warp. So each reads as much as
// one split wrote, however many splits there are. `thread` counts among the cluster's consumers.
DEVICE void merge_splits(const Params& p, const Splitting& splitting, u32 thread) {
  constexpr int WARPS = CLUSTER_CTAS * CONSUMERS * WARPGROUP / WARP, ROW_GROUPS = TILE_ROWS / 8;
  const u32 splits = uniform(splitting.splits);
  if (splits == 0) return;
  wait_for_splits(p, splitting, thread == 0);
  ROLLED for (u32 split_id = cluster_index(); split_id < splits; split_id += cluster_count()) {
    const int2 place = place_of(p, splitting, split_id);
    const u32 split = uniform(place.x), per_tile = uniform(place.y);
    const int log2_slices = (per_tile <= LOADS / 2) + (per_tile <= LOADS / 4) + (per_tile <= LOADS / 8);
    const u32 tasks = ROW_GROUPS * ((OUTPUT_COLUMNS / 16 - 1 >> log2_slices) + 1);
    ROLLED for (u32 task = thread / WARP * per_tile + split; task < tasks; task += WARPS * per_tile) {
      const int row = task % ROW_GROUPS * 8 + lane() / 4;
      const int first_slice = (task / ROW_GROUPS * 4 << log2_slices) + lane() % 4;
      merge_row(p, &partial_tile(p, split_id - split), per_tile, row, first_slice, log2_slices);
    }
  }
}
