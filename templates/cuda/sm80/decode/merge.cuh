// Merges partial results: first those of a Q tile's warps, then those of the request's splits.
#pragma once
#include "ptx/atomics.cuh"
#include "sm80/decode/shared.cuh"

constexpr int SLICES = HEAD_DIM_V / 4;

// Calls `visit(local_tile, tile, row, slice)` for each slice of the CTA's rows, spread over its threads.
template <class Visit> DEVICE void for_each_slice(const Params& p, const Split& split, Visit visit) {
  const int rows = uniform(min(split.rows.size(), TILE_ROWS));
  ROLLED for (u32 first = 0; first < rows * tiles_per_cta(p) * SLICES; first += THREADS) {
    const u32 item = first + threadIdx.x;
    const int local_tile = item / SLICES & tiles_per_cta(p) - 1, row = item / SLICES >> log2_tiles_per_cta(p);
    const QTile tile = tile_of_cta(p, split, local_tile);
    if (row < tile.rows) visit(local_tile, tile, row, item % SLICES);
    __syncwarp();
  }
}

// Each number of warps has code of its own, which takes half the instructions of a loop.
template <int TILES = 1> DEVICE PartialSlice merged_warps(const Params& p, const PartialRow& first, int slice) {
  constexpr int WARPS_PER_TILE = WARPS / TILES;
  if constexpr (STREAM_K && WARPS_PER_TILE > 1) {
    if (tiles_per_cta(p) > TILES) return merged_warps<2 * TILES>(p, first, slice);
  }
  return PartialSlice::merged<WARPS_PER_TILE>(&first, TILES * sizeof(WarpMemory), WARPS_PER_TILE, slice);
}

// The splits meet in global memory, and the last to arrive does the work.
// Ends with a barrier after its last read of the warps' memory.
DEVICE void merge_in_scratch(const Params& p, Shared& shared, const Split& split) {
  const int count = STREAM_K ? split.ranges.size() : 1, first_tile = blockIdx.x * tiles_per_cta(p);
  __syncthreads();
  for_each_slice(p, split, [&](int local_tile, const QTile& tile, int row, int slice) {
    const PartialSlice merged = merged_warps(p, shared.warps[local_tile].results[row], slice);
    if (count == 1) store_result(p, tile.row(row), slice, merged);
    else merged.store(partial_row(p, split.ranges, blockIdx.y, first_tile + local_tile, row), slice);
  });
  __syncthreads();  // thread 0 then arrives for the whole CTA's rows
  if (count == 1) return;
  u32* const counter = p.counters + 1 + split.ranges.begin * gridDim.x + blockIdx.x;  // 0 is the prefill kernel's
  if (!uniform(__syncthreads_or(threadIdx.x == 0 && arrives_last(counter, count)))) return;
  for_each_slice(p, split, [&](int local_tile, const QTile& tile, int row, int slice) {
    const PartialRows partials(p, split.ranges, first_tile + local_tile);
    store_result(p, tile.row(row), slice, partials.merged<8>(count, row, slice));
  });
}
