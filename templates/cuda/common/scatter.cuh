// Writes a step's keys and values to their slots of a server's cache.
#pragma once
#include "common/cache_write.cuh"
#include "ptx/warp.cuh"

extern "C" __global__ __launch_bounds__(THREADS) void scatter(const __grid_constant__ Params p) {
  const Part parts[2] = {PART(k), PART(v)};
  const u32 first = blockIdx.x * THREAD_CHUNKS * THREADS + threadIdx.x;
  Chunk chunks[2 * THREAD_CHUNKS];
  pdl_wait();
  pdl_launch_dependents();
  UNROLL for (int i = 0; i < 2 * THREAD_CHUNKS; i++) chunks[i].load(p, parts[i % 2], first + i / 2 * THREADS);
  UNROLL for (int i = 0; i < 2 * THREAD_CHUNKS; i++) chunks[i].store(p, parts[i % 2]);
}
