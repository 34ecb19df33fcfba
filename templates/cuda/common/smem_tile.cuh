// The layout of matrices in shared memory.
#pragma once
#include "prelude.cuh"

constexpr int SWIZZLE_BYTES = 128;
constexpr int STEP_BYTES = 32;  // along K, of one matrix instruction

// A matrix in shared memory, stored as subtiles that are 128 bytes wide. Within a subtile, the 16-byte chunk c of row r
// lies at c ^ r % 8. This is the 128-byte swizzle of both TMA and wgmma, and it spares ldmatrix any bank conflict.
template <int ROWS, int ROW_BYTES> struct alignas(1024) SmemTile {
  static_assert(ROWS % 8 == 0, "the swizzle repeats every 8 rows");
  static constexpr int SUBTILES = ceil_div(ROW_BYTES, SWIZZLE_BYTES), SUBTILE_BYTES = ROWS * SWIZZLE_BYTES;
  static constexpr int BYTES = SUBTILES * SUBTILE_BYTES;

  DEVICE u32 subtile(int index) const { return shared_address(this) + index * SUBTILE_BYTES; }

  DEVICE u32 chunk(int row, int index) const {
    return subtile(index / 8) + row * SWIZZLE_BYTES + (index % 8 ^ row % 8) * 16;
  }

  // `chunk(row, 2 * step + half)`, in a form that leaves the compiler no address to keep in a register for each step.
  DEVICE u32 chunk_of_step(int row, int step, int half) const {
    return (chunk(row, half) ^ step % 4 * STEP_BYTES) + step / 4 * SUBTILE_BYTES;
  }

 private:
  char bytes_[BYTES];
};
