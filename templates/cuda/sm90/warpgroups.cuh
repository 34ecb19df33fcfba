// How the threads of a warpgroup find their rows, and meet.
#pragma once
#include "ptx/barrier.cuh"
#include "ptx/wgmma.cuh"

constexpr int WARPS_PER_GROUP = WARPGROUP / WARP;

// The address that a lane gives when its warp moves 16 columns of its 16 rows.
DEVICE int matrix_row() { return threadIdx.x / WARP % WARPS_PER_GROUP * 16 + lane() % 16; }
template <class Buffer> DEVICE u32 matrix_address(const Buffer& buffer, int step) {
  return buffer.chunk_of_step(matrix_row(), step, lane() / 16);
}

DEVICE void sync_warpgroup() { named_barrier_sync(1 + threadIdx.x / WARPGROUP, WARPGROUP); }
