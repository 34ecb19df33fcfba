// Moving data: the tensor copy engine (TMA), asynchronous copies by threads, and matrix fragments.
#pragma once
#include "ptx/barrier.cuh"

// A place in a five-axis tensor map, innermost axis first.
struct Coordinates {
  int at[5];
};

DEVICE void prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }
DEVICE void prefetch(const char*) {}  // an operand that has no map

// Data that is read once should be the first to leave L2.
template <bool ONCE> DEVICE u64 l2_policy() {
  u64 policy;
  if constexpr (ONCE) asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  else asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  return policy;
}

// What lies outside the map arrives as zeros, and counts towards the barrier's bytes all the same.
template <bool ONCE> DEVICE void load_box(u32 to, const TensorMap& map, const Coordinates& from, Barrier& landed) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%3, %4, %5, %6, %7}], [%2], %8;" ::"r"(to),
      "l"(&map), "r"(landed.address()), "r"(from.at[0]), "r"(from.at[1]), "r"(from.at[2]), "r"(from.at[3]),
      "r"(from.at[4]), "l"(l2_policy<ONCE>())
      : "memory");
}

// What lies outside the map is dropped. No coordinate may be negative.
DEVICE void store_box(const TensorMap& map, const Coordinates& to, u32 from) {
  asm volatile("cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5, %6}], [%1];" ::"l"(&map),
               "r"(from), "r"(to.at[0]), "r"(to.at[1]), "r"(to.at[2]), "r"(to.at[3]), "r"(to.at[4])
               : "memory");
}

// After this, the shared memory behind this thread's `store_box` calls may be overwritten.
DEVICE void wait_until_boxes_are_read() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}
DEVICE void wait_until_boxes_are_written() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// Needed between threads' writes to shared memory, cp.async among them, and their use by the copy engine or wgmma.
// It may stand in the writer before a barrier, or in the reader after it.
DEVICE void fence_for_async_readers() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// If not `wanted`, reads nothing and writes zeros.
template <bool ONCE> DEVICE void copy_16_bytes(u32 to, const void* from, bool wanted) {
  if constexpr (ONCE) {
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
DEVICE void end_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int STILL_RUNNING> DEVICE void wait_for_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(STILL_RUNNING) : "memory");
}
DEVICE void wait_for_all_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// A predicate, not a branch, so that several loads are in flight together.
DEVICE int load_if(bool condition, const int* from, int otherwise) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.s32 %0, [%1]; }"
               : "+r"(otherwise)
               : "l"(from), "r"(u32(condition)));
  return otherwise;
}

DEVICE uint4 load_chunk(u32 from) {
  uint4 x;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
               : "r"(from)
               : "memory");
  return x;
}

DEVICE void store_chunk(u32 to, uint4 x) {
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w) : "memory");
}

// Four 8 x 8 matrices of 16-bit numbers. Lane 8m + r gives the address of row r of matrix m.
DEVICE void store_matrices(u32 row_address, u32 m0, u32 m1, u32 m2, u32 m3) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address), "r"(m0), "r"(m1),
               "r"(m2), "r"(m3)
               : "memory");
}

DEVICE void load_matrices(u32 (&m)[4], u32 row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(row_address)
               : "memory");
}

DEVICE void load_matrices_transposed(u32 (&m)[4], u32 row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(row_address)
               : "memory");
}
