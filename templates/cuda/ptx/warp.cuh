// Shuffles, votes and reductions within a warp, register reallocation, and programmatic dependent launch (PDL).
#pragma once
#include "prelude.cuh"

constexpr u32 ALL_LANES = 0xffffffff;

DEVICE int lane() { return threadIdx.x % WARP; }

// Read anew at each call, so that what follows from it is not hoisted out of a loop that has no registers to keep it
// in.
DEVICE u32 fresh_lane() {
  u32 lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane % WARP;
}
DEVICE u32 fresh_thread() {
  u32 thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

template <class T> DEVICE T shuffle(T value, int source) { return __shfl_sync(ALL_LANES, value, source); }

// From one of the eight lanes that this one is among.
template <class T> DEVICE T* shuffle_among_eight(T* address, int source) {
  return reinterpret_cast<T*>(__shfl_sync(ALL_LANES, u64(address), source, 8));
}

DEVICE bool any_lane(bool condition) { return __any_sync(ALL_LANES, condition); }
DEVICE int warp_max(int value) { return __reduce_max_sync(ALL_LANES, value); }
DEVICE int warp_sum(int value) { return __reduce_add_sync(ALL_LANES, value); }

// Tells ptxas that all lanes agree on a value. It then keeps what follows from it, such as wgmma's descriptors, in
// uniform registers, and guards no shuffle against divergence. For Ampere it takes only a reduction's word for that.
DEVICE int uniform(int value) { return HOPPER ? shuffle(value, 0) : warp_max(value); }
DEVICE int uniform_from(int value, int source) {
  return HOPPER ? shuffle(value, source) : uniform(shuffle(value, source));
}

// Over the lanes whose numbers differ only in the bits from FIRST up to, but not including, END.
template <int FIRST, int END> DEVICE float lanes_sum(float value) {
  UNROLL for (int bit = FIRST; bit < END; bit *= 2) value += __shfl_xor_sync(ALL_LANES, value, bit);
  return value;
}
template <int FIRST, int END> DEVICE float lanes_max(float value) {
  UNROLL for (int bit = FIRST; bit < END; bit *= 2) value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, bit));
  return value;
}

// The sum over this lane and all below it, for the first LANES lanes.
template <int LANES = WARP> DEVICE int prefix_sum(int value) {
  UNROLL for (int step = 1; step < LANES; step *= 2) {
    const int below = __shfl_up_sync(ALL_LANES, value, step);
    if (lane() >= step) value += below;
  }
  return value;
}

// True in one lane. Unlike `lane() == 0`, it leaves ptxas sure that the warp's control flow stays uniform.
DEVICE bool elect_one() {
  u32 chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, -1; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}

// ptxas moves no instruction across this one, which only ticks a counter for profilers.
DEVICE void scheduling_barrier() { asm volatile("pmevent 1;" ::: "memory"); }

// All four warps of a warpgroup must call these together.
template <int COUNT> DEVICE void setmaxnreg_dec() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> DEVICE void setmaxnreg_inc() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// A kernel that is launched to overlap its predecessor may not touch global memory before this.
// Only Hopper's are launched so.
DEVICE void pdl_wait() {
  if constexpr (HOPPER) asm volatile("griddepcontrol.wait;" ::: "memory");
}
DEVICE void pdl_launch_dependents() {
  if constexpr (HOPPER) asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}
