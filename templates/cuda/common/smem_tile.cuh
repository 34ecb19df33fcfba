// The layout of matrices in shared memory.
#pragma once
#include "prelude.cuh"

constexpr int PANEL_ROW_BYTES = 128;
constexpr int STEP_BYTES = 32;  // the depth of one matrix instruction

// A matrix in shared memory, cut into panels of 128 bytes a row. Within a panel, the 16-byte chunk c of row r lies at
// c ^ r % 8. This is the 128-byte swizzle of both the copy engine and wgmma.
template <int ROWS, int ROW_BYTES> struct alignas(1024) Panels {
  static_assert(ROWS % 8 == 0, "the swizzle repeats every 8 rows");
  static constexpr int COUNT = ceil_div(ROW_BYTES, PANEL_ROW_BYTES), PANEL_BYTES = ROWS * PANEL_ROW_BYTES;
  static constexpr int BYTES = COUNT * PANEL_BYTES;

  DEVICE u32 panel(int index) const { return shared_address(this) + index * PANEL_BYTES; }

  DEVICE u32 chunk(int row, int index) const {
    return panel(index / 8) + row * PANEL_ROW_BYTES + (index % 8 ^ row % 8) * 16;
  }

  // `chunk(row, 2 * step + half)`, in a form that leaves the compiler no address to keep in a register for each step.
  DEVICE u32 chunk_of_step(int row, int step, int half) const {
    return (chunk(row, half) ^ step % 4 * STEP_BYTES) + step / 4 * PANEL_BYTES;
  }

 private:
  char bytes_[BYTES];
};
