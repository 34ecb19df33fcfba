// Merges partial results: first those of a Q tile's warps, then those of the request's splits.
#pragma once
#include "common/merged_slices.cuh"
#include "ptx/atomics.cuh"
#include "sm80/decode/shared.cuh"

constexpr int SLICES = HEAD_DIM_V / 4;

// With TILES Q tiles to a CTA, a thread takes as many slices of a row. So more tiles take no more passes.
template <int TILES> class ScratchMerge {
 public:
  DEVICE ScratchMerge(const Params& p, const Split& split) : p_(p), split_(split) {}

  // The splits meet in global memory, and the last to arrive does the work.
  // Ends with a barrier after its last read of the warps' memory.
  DEVICE void run(Shared& shared) const {
    const int count = STREAM_K ? split_.ranges.size() : 1;
    __syncthreads();
    for_each_part([&](int local_tile, const QTile& tile, int row, int slice) {
      const MergedSlices<TILES, WARPS / TILES> merged(WARPS / TILES, LaneGroups{}, [&](int i, float4* slices) {
        return shared.warps[i * TILES + local_tile].results[row].read<TILES>(slice, slices);
      });
      if (count == 1) merged.template store<STEP>(p_, tile.row(row), slice);
      else merged.template store<STEP>(partial_row(p_, split_.ranges, blockIdx.y, index_of(local_tile), row), slice);
    });
    __syncthreads();  // thread 0 then arrives for the whole CTA's rows
    if (count == 1) return;
    u32* const counter = p_.counters + 1 + split_.ranges.begin * gridDim.x + blockIdx.x;  // 0 is the prefill kernel's
    if (!uniform(__syncthreads_or(threadIdx.x == 0 && arrives_last(counter, count)))) return;
    for_each_part([&](int local_tile, const QTile& tile, int row, int slice) {
      const PartialRows partials(p_, split_.ranges, index_of(local_tile));
      const auto of_split = [&](int i, float4* slices) { return partials.at(i, row).read<TILES>(slice, slices); };
      MergedSlices<TILES, 8 / TILES + 1>(count, LaneGroups{}, of_split).template store<STEP>(p_, tile.row(row), slice);
    });
  }

 private:
  static constexpr int STEP = ceil_div(SLICES, TILES);

  DEVICE static int index_of(int local_tile) { return blockIdx.x * TILES + local_tile; }

  // Calls `visit(local_tile, tile, row, first_slice)` for each thread's part of the CTA's rows.
  template <class Visit> DEVICE void for_each_part(Visit visit) const {
    const int rows = uniform(min(split_.rows.size(), TILE_ROWS));
    ROLLED for (u32 first = 0; first < rows * TILES * STEP; first += THREADS) {
      const u32 item = first + threadIdx.x;
      const int local_tile = item / STEP % TILES, row = item / STEP / TILES;
      const QTile tile(p_, split_, index_of(local_tile));
      if (row < tile.rows) visit(local_tile, tile, row, item % STEP);
      __syncwarp();
    }
  }

  const Params& p_;
  const Split& split_;
};

// Each number of Q tiles has code of its own, which takes half the instructions of a loop.
template <int TILES = 1> DEVICE void merge_in_scratch(const Params& p, Shared& shared, const Split& split) {
  if constexpr (STREAM_K && TILES < MAX_TILES_PER_CTA) {
    if (tiles_per_cta(p) > TILES) return merge_in_scratch<2 * TILES>(p, shared, split);
  }
  ScratchMerge<TILES>(p, split).run(shared);
}
