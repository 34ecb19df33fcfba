// Thread blocks that run together, and can write each other's shared memory.
#pragma once
#include "base.cuh"

// All threads of the cluster alternate between arriving and waiting. A relaxed arrival publishes no writes.
DEVICE void arrive_at_cluster() { asm volatile("barrier.cluster.arrive.release.aligned;" ::: "memory"); }
DEVICE void arrive_at_cluster_relaxed() { asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory"); }
DEVICE void wait_for_cluster() { asm volatile("barrier.cluster.wait.acquire.aligned;" ::: "memory"); }

// The same place in the shared memory of the cluster's thread block `rank`.
template <class T> DEVICE T& in_thread_block(T& mine, int rank) {
  T* theirs;
  asm("mapa.u64 %0, %1, %2;" : "=l"(theirs) : "l"(&mine), "r"(rank));
  return *theirs;
}
