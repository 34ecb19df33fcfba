// Asynchronous matrix products by a warpgroup, and the layout of their accumulators.
// See "Asynchronous Warpgroup Level Matrix Multiply-Accumulate" in the PTX manual.
#pragma once
#include "ptx/warp.cuh"

constexpr int WGMMA_ROWS = 64;

// How the depth of a product runs through an operand in shared memory.
enum class Depth { along_rows, across_rows };

// Both give d (64 x COLUMNS, float32) = a b, plus d if they add. generated.jinja defines them for the widths in use.
// Here a is in shared memory, with the depth along its rows.
template <int COLUMNS, bool ADD, Depth B = Depth::along_rows> DEVICE void wgmma_shared(float* d, u64 a, u64 b);
// Here a is four registers. It always adds.
template <int COLUMNS, Depth B = Depth::across_rows> DEVICE void wgmma_registers(float* d, const u32* a, u64 b);

DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int STILL_RUNNING> DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(STILL_RUNNING) : "memory");
}

// Keeps the compiler from moving these registers' reads and writes across a wgmma or its wait.
template <int COUNT> DEVICE void pin(float* registers) {
  UNROLL for (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(registers[i])::"memory");
}
template <int COUNT> DEVICE void pin(u32* registers) {
  UNROLL for (int i = 0; i < COUNT; i++) asm volatile("" : "+r"(registers[i])::"memory");
}

// A thread holds two rows of an accumulator, and two adjacent columns in every eight.
// Its element i is in the row `fragment_row(half_of(i))` and the column `fragment_column(i) + first_column()`.
DEVICE constexpr int half_of(int i) { return i / 2 % 2; }
DEVICE constexpr int fragment_column(int i) { return i / 4 * 8 + i % 2; }
DEVICE int fragment_row(int half) { return threadIdx.x / WARP % 4 * 16 + lane() / 4 + half * 8; }
DEVICE int first_column() { return lane() % 4 * 2; }
