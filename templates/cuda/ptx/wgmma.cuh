// Asynchronous matrix products by a warpgroup.
// See "Asynchronous Warpgroup Level Matrix Multiply-Accumulate" in the PTX manual.
#pragma once
#include "ptx/fragments.cuh"

constexpr int WGMMA_ROWS = 64;

// Whether the rows of an operand in shared memory run along the product's K dimension, or along M or N.
enum class Major { k, mn };

// Both give d (64 x COLUMNS, float32) = a b, plus d if they add. wgmma.jinja defines them for the widths in use.
// Here a is in shared memory, and K-major.
template <int COLUMNS, bool ADD, Major B = Major::k> DEVICE void wgmma_ss(float* d, u64 a, u64 b);
// Here a is four registers. It always adds.
template <int COLUMNS, Major B = Major::mn> DEVICE void wgmma_rs(float* d, const u32* a, u64 b);

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
