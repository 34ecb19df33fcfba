// Thread blocks that run together, and can write each other's shared memory.
#pragma once
#include "ptx/barrier.cuh"

// All threads of the cluster alternate between arriving and waiting. This publishes no writes.
DEVICE void arrive_at_cluster() { asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory"); }
DEVICE void wait_for_cluster() { asm volatile("barrier.cluster.wait.acquire.aligned;" ::: "memory"); }

// The same place in the shared memory of the cluster's thread block `rank`.
DEVICE u32 in_thread_block(u32 mine, int rank) {
  u32 theirs;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(theirs) : "r"(mine), "r"(rank));
  return theirs;
}

// Writes that thread block's `place`, and counts the bytes on its `landed`.
DEVICE void send_to_thread_block(int rank, float4& place, float4 x, Barrier& landed) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(
                   in_thread_block(shared_address(&place), rank)),
               "r"(in_thread_block(landed.address(), rank)), "f"(x.x), "f"(x.y), "f"(x.z), "f"(x.w)
               : "memory");
}
