// cp.async: asynchronous copies from global to shared memory.
#pragma once
#include "ptx/memory.cuh"

// If not `wanted`, reads nothing and writes zeros. ptxas has miscompiled the cache hint, so only the target whose own
// binaries are tested on a GPU gets it.
template <bool ONCE> DEVICE void cp_async_16(u32 to, const void* from, bool wanted) {
  if constexpr (ONCE && HOPPER) {
    asm volatile(
        "{ .reg .pred skip; setp.eq.u32 skip, %2, 0; cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, skip, %3; }" ::
            "r"(to),
        "l"(from), "r"(u32(wanted)), "l"(l2_policy<true>())
        : "memory");
  } else {
    asm volatile(
        "{ .reg .pred skip; setp.eq.u32 skip, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, skip; }" ::"r"(to),
        "l"(from), "r"(u32(wanted))
        : "memory");
  }
}
DEVICE void cp_async_8(u32 to, const void* from, bool wanted) {
  asm volatile("{ .reg .pred skip; setp.eq.u32 skip, %2, 0; cp.async.ca.shared.global [%0], [%1], 8, skip; }" ::"r"(to),
               "l"(from), "r"(u32(wanted))
               : "memory");
}
DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}
DEVICE void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }
