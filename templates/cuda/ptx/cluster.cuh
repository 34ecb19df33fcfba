// Clusters: CLUSTER_CTAS adjacent CTAs that run at the same time, and can reach each other's shared memory.
#pragma once
#include "ptx/barrier.cuh"

DEVICE u32 cluster_rank() { return blockIdx.x % CLUSTER_CTAS; }
DEVICE u32 cluster_index() { return blockIdx.x / CLUSTER_CTAS; }
DEVICE u32 cluster_count() { return gridDim.x / CLUSTER_CTAS; }

// No CTA may reach another before that has initialised its mbarriers, or after it has ended.
DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// The same place in the shared memory of the CTA with this rank.
DEVICE u32 address_in(u32 rank, u32 address) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

DEVICE void arrive_in_if(bool condition, u32 rank, const Barrier& barrier) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0]; }" ::"r"(
                   address_in(rank, barrier.address())),
               "r"(u32(condition))
               : "memory");
}

// The four bytes count towards that CTA's `landed`.
DEVICE void send_to(u32 rank, const int& place, int value, const Barrier& landed) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2];" ::"r"(
                   address_in(rank, shared_address(&place))),
               "r"(value), "r"(address_in(rank, landed.address()))
               : "memory");
}
