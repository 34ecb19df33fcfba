// mbarriers, which lie in shared memory, and the hardware's named barriers.
#pragma once
#include "ptx/warp.cuh"

template <class Condition> DEVICE void spin_until(Condition holds) {
  constexpr i64 STALL_CYCLES = 1ll << 32;
  for (const i64 start = TRAP_ON_STALL ? clock64() : 0; !holds();) {
    if (TRAP_ON_STALL && clock64() - start > STALL_CYCLES) asm volatile("trap;");
  }
}

// A phase ends once `arrivals` threads have arrived and all expected bytes have landed. Phases alternate in parity.
class Barrier {
 public:
  DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  DEVICE void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory"); }

  // A predicate, not a branch: a branch on the lane makes ptxas move wgmma's descriptors out of uniform registers.
  DEVICE void arrive_if(bool condition) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(address()),
                 "r"(u32(condition))
                 : "memory");
  }

  DEVICE void arrive_and_expect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }

  // For a whole warp to call.
  DEVICE void arrive_and_expect_if(bool condition, int bytes) {
    if (condition) arrive_and_expect(bytes);
    __syncwarp();
  }

  // One arrival for a whole warp. The phase cannot end before all its lanes' earlier cp.async have landed.
  DEVICE void warp_arrive_after_cp_async() {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
    __syncwarp();
    arrive_if(lane() == 0);
  }

  // Arrives when all of this thread's earlier cp.async have landed.
  DEVICE void arrive_after_cp_async() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  // Waits for the end of the phase of this parity. On a new barrier, a wait for parity 1 passes at once.
  DEVICE void wait(u32 parity) {
    if constexpr (TRAP_ON_STALL) {
      spin_until([&] { return has_passed(parity); });
    } else {
      asm volatile(
          "{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN; }" ::"r"(
              address()),
          "r"(parity)
          : "memory");
    }
  }

  DEVICE u32 address() const { return shared_address(this); }

 private:
  DEVICE bool has_passed(u32 parity) {
    u32 passed;
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(passed)
                 : "r"(address()), "r"(parity)
                 : "memory");
    return passed;
  }

  u64 state_;
};

// Makes newly initialised mbarriers visible to TMA.
DEVICE void fence_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// Id 0 belongs to __syncthreads. `threads` counts those that wait and those that only arrive.
DEVICE void named_barrier_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
DEVICE void named_barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
DEVICE bool named_barrier_any(int id, int threads, bool condition) {
  u32 any;
  asm volatile("{ .reg .pred p, q; setp.ne.u32 p, %3, 0; bar.red.or.pred q, %1, %2, p; selp.u32 %0, 1, 0, q; }"
               : "=r"(any)
               : "r"(id), "r"(threads), "r"(u32(condition))
               : "memory");
  return any;
}
