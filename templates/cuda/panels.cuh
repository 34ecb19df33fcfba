// The layout of matrices in shared memory.
#pragma once
#include "base.cuh"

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

  // Descriptors of the part that one instruction reads, for a depth along the rows (Q and K) and across them (V).
  DEVICE u64 along_rows(int step) const { return descriptor(step / 4 * PANEL_BYTES + step % 4 * STEP_BYTES); }
  DEVICE u64 across_rows(int step, int first_panel = 0) const {
    return descriptor(first_panel * PANEL_BYTES + step * 16 * PANEL_ROW_BYTES);
  }

 private:
  // In units of 16 bytes: the start at bit 0, the way to the next panel at bit 16, and to the next 8 rows at bit 32.
  // Bit 62 selects the swizzle.
  DEVICE u64 descriptor(int offset) const {
    const u32 start = shared_address(this) / 16 + (PANEL_BYTES / 16 << 16);
    u64 whole;  // volatile, or a loop's descriptors are all made ahead of it and crowd out the uniform registers
    asm volatile("{ .reg .u32 low; add.u32 low, %1, %2; mov.b64 %0, {low, %3}; }"
                 : "=l"(whole)
                 : "r"(start), "r"(offset / 16), "n"(8 * PANEL_ROW_BYTES / 16 | 1 << 30));
    return whole;
  }

  char bytes_[BYTES];
};
