// Asynchronous copies and additions of contiguous bytes from shared to global memory, and their order across CTAs.
// Addresses and sizes are multiples of 16. The waits are those of TMA's stores.
#pragma once
#include "ptx/tma.cuh"

DEVICE void bulk_store(void* to, u32 from, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to), "r"(from), "r"(bytes)
               : "memory");
}

// L2 does the additions, each of which is atomic.
DEVICE void bulk_add(void* to, u32 from, int bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to), "r"(from),
               "r"(bytes)
               : "memory");
}

// Orders the two above with this thread's plain accesses to global memory, such as those of a flag.
DEVICE void fence_proxy_async_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

DEVICE u32 load_acquire(const u32* flag) {
  u32 value;
  asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
  return value;
}
DEVICE void store_release(u32* flag, u32 value) {
  asm volatile("st.release.gpu.u32 [%0], %1;" ::"l"(flag), "r"(value) : "memory");
}
