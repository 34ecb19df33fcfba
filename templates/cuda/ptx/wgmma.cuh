// Asynchronous matrix products by a warpgroup.
// See "Asynchronous Warpgroup Level Matrix Multiply-Accumulate" in the PTX manual.
#pragma once
#include "ptx/fragments.cuh"

constexpr int WGMMA_ROWS = 64;

// How the depth of a product runs through an operand in shared memory.
enum class Depth { along_rows, across_rows };

// Both give d (64 x COLUMNS, float32) = a b, plus d if they add. wgmma.jinja defines them for the widths in use.
// Here a is in shared memory, with the depth along its rows.
template <int COLUMNS, bool ADD, Depth B = Depth::along_rows> DEVICE void wgmma_shared(float* d, u64 a, u64 b);
// Here a is four registers. It always adds.
template <int COLUMNS, Depth B = Depth::across_rows> DEVICE void wgmma_registers(float* d, const u32* a, u64 b);

DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int STILL_RUNNING> DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(STILL_RUNNING) : "memory");
}
