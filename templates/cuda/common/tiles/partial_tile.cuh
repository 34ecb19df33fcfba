// What one split of a tile leaves in scratch. L2 is slow to take part of a sector, so in this layout a warp writes
// whole lines.
#pragma once
#include "common/partial.cuh"
#include "common/tiles/tile.cuh"
#include "ptx/fragments.cuh"

struct alignas(128) PartialTile {
  float4 output[OUTPUT_COLUMNS / 8][TILE_ROWS][2];  // not yet divided by the sum
  float2 max_and_sum[TILE_ROWS];
  Tile tile;
  int split, splits;   // the splits of a tile lie side by side
  int claimed_before;  // the split that the same cluster had before, if any

  // `fragment` is this thread's part of an accumulator of COUNT columns, from the row's first number on.
  template <int FIRST, int COUNT> DEVICE void store_columns(int row, const float* fragment) {
    UNROLL for (int i = 0; i < smaller(COUNT, OUTPUT_COLUMNS - FIRST) / 8; i++) {
      reinterpret_cast<float2*>(output[FIRST / 8 + i][row])[lane() % 4] = {fragment[4 * i], fragment[4 * i + 1]};
    }
  }

  DEVICE void store(int row, const float* fragment, float row_max, float row_sum) {
    store_columns<0, OUTPUT_COLUMNS>(row, fragment);
    if (first_column() == 0) max_and_sum[row] = {row_max, row_sum};
  }

  // The slice `first + 4 * n`, or some other if that lies past the row's end.
  DEVICE float4 slice(int row, u32 first, int n) const {
    const u32 columns = first / 2 + 2 * n;
    return output[OUTPUT_COLUMNS % 64 ? min(columns, OUTPUT_COLUMNS / 8 - 1) : columns][row][first % 2];
  }
};
static_assert(sizeof(PartialTile) == PARTIAL_TILE_BYTES, "the host must give scratch of the right size");

DEVICE PartialTile& partial_tile(const Params& p, u32 index) {
  return reinterpret_cast<PartialTile*>(p.partials + p.partials_at)[index];
}
