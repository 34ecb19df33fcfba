// TMA: asynchronous copies of a box of a tensor map, between global and shared memory.
#pragma once
#include "ptx/barrier.cuh"
#include "ptx/memory.cuh"

// Into a five-dimensional tensor map, innermost axis first.
struct Coordinates {
  int at[5];
};

DEVICE void prefetch_tensor_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}
DEVICE void prefetch_tensor_map(const char*) {}  // an operand that has no map

// What lies outside the map arrives as zeros, and counts towards the barrier's bytes all the same.
DEVICE void tma_load(u32 to, const TensorMap& map, const Coordinates& from, Barrier& full, u64 policy) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%3, %4, %5, %6, %7}], [%2], %8;" ::"r"(to),
      "l"(&map), "r"(full.address()), "r"(from.at[0]), "r"(from.at[1]), "r"(from.at[2]), "r"(from.at[3]),
      "r"(from.at[4]), "l"(policy)
      : "memory");
}

// The same, but the box lands in each of the cluster's CTAS, and counts towards the barrier there.
template <int CTAS> DEVICE void tma_multicast(u32 to, const TensorMap& map, const Coordinates& from, Barrier& full) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%3, %4, %5, %6, %7}], [%2], %8;" ::"r"(to),
      "l"(&map), "r"(full.address()), "r"(from.at[0]), "r"(from.at[1]), "r"(from.at[2]), "r"(from.at[3]),
      "r"(from.at[4]), "h"(u16((1 << CTAS) - 1))
      : "memory");
}

// Brings a box into L2.
DEVICE void tma_prefetch(const TensorMap& map, const Coordinates& from) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(&map), "r"(from.at[0]),
               "r"(from.at[1]), "r"(from.at[2]), "r"(from.at[3]), "r"(from.at[4]));
}

// Contiguous bytes, with no map. Both addresses and the size are multiples of 16.
DEVICE void bulk_load(u32 to, const void* from, int bytes, Barrier& full) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
               "l"(from), "r"(bytes), "r"(full.address())
               : "memory");
}

// What lies outside the map is dropped. No coordinate may be negative.
DEVICE void tma_store(const TensorMap& map, const Coordinates& to, u32 from) {
  asm volatile("cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5, %6}], [%1];" ::"l"(&map),
               "r"(from), "r"(to.at[0]), "r"(to.at[1]), "r"(to.at[2]), "r"(to.at[3]), "r"(to.at[4])
               : "memory");
}

// After this, the shared memory behind this thread's TMA stores may be overwritten.
DEVICE void tma_store_wait_read() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}
DEVICE void tma_store_wait() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// Needed between threads' writes to shared memory, cp.async among them, and their use by TMA or wgmma. It may stand in
// the writer before a barrier, or in the reader after it.
DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
