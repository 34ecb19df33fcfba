// The accumulators of matrix products. wgmma lays them out as four warps of mma.sync do, with 16 rows each.
#pragma once
#include "ptx/warp.cuh"

// Keeps the compiler from moving these registers' reads and writes across a wgmma or its wait.
template <int COUNT> DEVICE void fence_operands(float* registers) {
  UNROLL for (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(registers[i])::"memory");
}
template <int COUNT> DEVICE void fence_operands(u32* registers) {
  UNROLL for (int i = 0; i < COUNT; i++) asm volatile("" : "+r"(registers[i])::"memory");
}

// A thread holds two rows of an accumulator, and two adjacent columns in every eight.
// Its element i is in the row `fragment_row(half_of(i))` and the column `fragment_column(i) + first_column()`.
DEVICE constexpr int half_of(int i) { return i / 2 % 2; }
DEVICE constexpr int fragment_column(int i) { return i / 4 * 8 + i % 2; }
DEVICE int fragment_row(int half) { return threadIdx.x / WARP % 4 * 16 + lane() / 4 + half * 8; }
DEVICE int first_column() { return lane() % 4 * 2; }

// Each of a thread's two rows by a factor of its own.
template <int COUNT> DEVICE void scale_rows(float (&accumulator)[COUNT], float2 factors) {
  UNROLL for (int i = 0; i < COUNT; i++) accumulator[i] *= half_of(i) ? factors.y : factors.x;
}
template <int COUNT> DEVICE void scale_rows_if_needed(float (&accumulator)[COUNT], float2 factors) {
  if (any_lane(factors.x != 1 || factors.y != 1)) scale_rows(accumulator, factors);
}
