// Counters in global memory, through which thread blocks meet. A thread that reads a count sees all that those who made
// it, and those who met them at a barrier, wrote before.
#pragma once
#include "ptx/barrier.cuh"

// Counts this thread in, and says whether it is the last of `expected`. The count then wraps to 0 for the next launch.
DEVICE bool arrives_last(u32* counter, u32 expected) {
  u32 before;
  asm volatile("atom.acq_rel.gpu.inc.u32 %0, [%1], %2;" : "=r"(before) : "l"(counter), "r"(expected - 1) : "memory");
  return before == expected - 1;
}

DEVICE void count_in(u32* counter, u32 count) {
  asm volatile("red.release.gpu.add.u32 [%0], %1;" ::"l"(counter), "r"(count) : "memory");
}

// Hangs unless the thread blocks that make the count are known to be running.
DEVICE void wait_for_count(const u32* counter, u32 least) {
  spin_until([&] {
    u32 count;
    asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
    return count >= least;
  });
}

// Adds one, and wraps to 0 at `end`. It neither waits nor publishes.
DEVICE void count_out(u32* counter, u32 end) {
  asm volatile("red.relaxed.gpu.inc.u32 [%0], %1;" ::"l"(counter), "r"(end - 1) : "memory");
}
