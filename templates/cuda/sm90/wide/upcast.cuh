// Widens a stage from fp8 to 16 bits, in place. A step is four rows for each warp of a warpgroup.
#pragma once
#include "sm90/keys/gather.cuh"
#include "sm90/wide/shared.cuh"

struct Unscaled {
  DEVICE Unscaled(u32) {}
  DEVICE u32 upcast(u32 four, int half, int) const { return upcast_to<OPERAND>(four, half); }
};

// A packed key of 512 has 448 fp8 channels and 64 of bfloat16. Behind all the page's keys, each has an exponent for
// each 64 channels. Those land just behind the place of its fp8 channels.
constexpr int FP8_CHANNELS = 448, PACKED_ROW_BYTES = 576, EXPONENTS_CHUNK = HEAD_DIM_V / 16;
struct ExponentScales {
  uint2 exponents;

  DEVICE ExponentScales(u32 address) : exponents(load_half_chunk(address)) {}
  DEVICE u32 upcast(u32 four, int half, int subtile) const {
    const u32 exponent = (subtile < 4 ? exponents.x : exponents.y) >> subtile % 4 * 8 & 0xff;
    return upcast_scaled(four, half, __uint_as_float(exponent << 23));
  }
};

// Makes the first SUBTILES of `tile`, each from 64 bytes of a row. A row's eight lanes take eight channels each.
template <int SUBTILES, class Scales, class Tile> DEVICE void upcast_rows(const Tile& tile, int step) {
  constexpr int AT_ONCE = 4;
  const int lane = fresh_lane();
  // The rows of a half-warp are four apart, which the swizzle puts in different banks.
  const int row = matrix_row() / 16 * 16 + step / 2 * 8 + step % 2 * 2 + lane / 16 + lane / 8 % 2 * 4;
  const u32 from = tile.chunk(row, lane % 8 / 2) + lane % 2 * 8, to = tile.chunk(row, lane % 8);
  const Scales scales(tile.chunk(row, EXPONENTS_CHUNK));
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

DEVICE void upcast_step(const Block& block, int step) {
  static_assert(!UPCASTS || !INDICES || ROPE_DIM == 0, "packed keys of 576 are the swapped kernel's");
  if constexpr (ROPE_DIM > 0) upcast_rows<1, Unscaled>(block.rope, step);
  if constexpr (INDICES) upcast_rows<FP8_CHANNELS / 64, ExponentScales>(block.nope, step);
  else upcast_rows<ceil_div(larger(NOPE_DIM, HEAD_DIM_V), 64), Unscaled>(block.nope, step);
}

DEVICE void upcast_share(Shared& shared, u32 item, Range steps) {
  shared.pipe.wait_full(item);
  ROLLED for (int step = steps.begin; step < steps.end; step++) upcast_step(shared.block(item), step);
  fence_proxy_async();
  __syncwarp();
  shared.upcast[item % STAGES].arrive_if(lane() == 0);
}
