// Counters in global memory, through which CTAs synchronise. A thread that reads a count sees all earlier writes of the
// threads that made it, and of those that had met them at a barrier.
#pragma once
#include "ptx/barrier.cuh"

// Counts this thread in, and says whether it is the last of `expected`. The count then wraps to 0 for the next launch.
DEVICE bool arrives_last(u32* counter, u32 expected) {
  u32 before;
  asm volatile("atom.acq_rel.gpu.inc.u32 %0, [%1], %2;" : "=r"(before) : "l"(counter), "r"(expected - 1) : "memory");
  return before == expected - 1;
}

// A ticket is the count before this thread's, which wraps to 0 after `tickets`. What the earlier holders wrote before
// their `release_for_tickets` is seen after `acquire_tickets`.
DEVICE u32 draw_ticket(u32* counter, u32 tickets) {
  u32 before;
  asm volatile("atom.relaxed.gpu.inc.u32 %0, [%1], %2;" : "=r"(before) : "l"(counter), "r"(tickets - 1) : "memory");
  return before;
}

DEVICE void release_for_tickets() {
  if constexpr (HOPPER) asm volatile("fence.release.gpu;" ::: "memory");
  else asm volatile("fence.acq_rel.gpu;" ::: "memory");  // Ampere has no fence of one side
}
DEVICE void acquire_tickets() {
  if constexpr (HOPPER) asm volatile("fence.acquire.gpu;" ::: "memory");
  else asm volatile("fence.acq_rel.gpu;" ::: "memory");
}

// Each half of these 16 bytes is one access, which may race with another CTA's.
DEVICE void store_relaxed(void* to, uint4 x) {
  asm volatile("st.relaxed.gpu.global.v2.b64 [%0], {%1, %2};" ::"l"(to), "l"(u64(x.y) << 32 | x.x),
               "l"(u64(x.w) << 32 | x.z)
               : "memory");
}

DEVICE void load_relaxed_if(bool condition, const float4* from, float4& x) {
  u64* const halves = reinterpret_cast<u64*>(&x);
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p ld.relaxed.gpu.global.v2.b64 {%0, %1}, [%2]; }"
               : "+l"(halves[0]), "+l"(halves[1])
               : "l"(from), "r"(u32(condition))
               : "memory");
}

DEVICE void add_relaxed(u32* counter, u32 count) {
  asm volatile("red.relaxed.gpu.add.u32 [%0], %1;" ::"l"(counter), "r"(count) : "memory");
}
DEVICE u32 fetch_add_relaxed(u32* counter, u32 count) {
  asm volatile("atom.relaxed.gpu.add.u32 %0, [%1], %0;" : "+r"(count) : "l"(counter) : "memory");
  return count;
}
DEVICE u32 load_relaxed(const u32* counter) {
  u32 count;
  asm volatile("ld.relaxed.gpu.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  return count;
}

DEVICE void add_release(u32* counter, u32 count) {
  asm volatile("red.release.gpu.add.u32 [%0], %1;" ::"l"(counter), "r"(count) : "memory");
}

// Hangs unless the CTAs that make the count are known to be running.
DEVICE void wait_for_count(const u32* counter, u32 target) {
  spin_until([&] {
    u32 count;
    asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
    return count >= target;
  });
}

// Adds one, and wraps to 0 at `end`. It neither waits nor publishes.
DEVICE void increment_relaxed(u32* counter, u32 end) {
  asm volatile("red.relaxed.gpu.inc.u32 [%0], %1;" ::"l"(counter), "r"(end - 1) : "memory");
}
