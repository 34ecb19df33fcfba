// Widens a stage from fp8 to 16 bits, in place. Each warp takes the rows that it has gathered, so no other need wait.
#pragma once
#include "sm90/mla/gather.cuh"

// Where a packed row's scales land: just behind its fp8 channels.
constexpr int SCALES_CHUNK = HEAD_DIM_V / 16;

struct Unscaled {
  DEVICE Unscaled(u32) {}
  DEVICE u32 upcast(u32 four, int half, int) const { return upcast_to<OPERAND>(four, half); }
};

// Makes the first SUBTILES of `tile`, each from 64 bytes of a row. A row's eight lanes take eight channels each.
template <int SUBTILES, class Scales, class Tile> DEVICE void upcast_rows(const Tile& tile) {
  constexpr int AT_ONCE = 4;
  ROLLED for (int step = 0; step < RowGather::ROWS / 4; step++) {
    // The rows of a half-warp are four apart, which the swizzle puts in different banks.
    const int row = RowGather::first_row() + step / 2 * 8 + step % 2 * 2 + lane() / 16 + lane() / 8 % 2 * 4;
    const u32 from = tile.chunk(row, lane() % 8 / 2) + lane() % 2 * 8, to = tile.chunk(row, lane() % 8);
    const Scales scales(tile.chunk(row, SCALES_CHUNK));
    // From the end of the row, so that nothing is overwritten before it has been read.
    UNROLL for (int end = SUBTILES; end > 0; end -= AT_ONCE) {
      uint2 narrow[AT_ONCE];
      UNROLL for (int i = larger(end - AT_ONCE, 0); i < end; i++) {
        narrow[i % AT_ONCE] = load_half_chunk((from ^ i % 2 * 64) + i / 2 * tile.SUBTILE_BYTES);
      }
      __syncwarp();
      UNROLL for (int i = larger(end - AT_ONCE, 0); i < end; i++) {
        const auto [x, y] = narrow[i % AT_ONCE];
        store_chunk(to + i * tile.SUBTILE_BYTES,
                    {scales.upcast(x, 0, i), scales.upcast(x, 1, i), scales.upcast(y, 0, i), scales.upcast(y, 1, i)});
      }
    }
  }
}

DEVICE void upcast_both_parts(const Block& block) {
  upcast_rows<1, Unscaled>(block.rope);
  upcast_rows<HEAD_DIM_V / 64, Unscaled>(block.nope);
}
