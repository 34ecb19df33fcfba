// The descriptors through which wgmma reads its operands from shared memory.
// See "Matrix Descriptor Format" in the PTX manual.
#pragma once
#include "common/smem_tile.cuh"

// In units of 16 bytes: the start at bit 0, the stride to the next subtile at bit 16, and to the next 8 rows at bit 32.
// Bit 62 selects the 128-byte swizzle.
template <class Operand> DEVICE u64 descriptor(const Operand& tile, int offset) {
  // In a cluster, the upper bits of an address hold the CTA's rank.
  const u32 address = CLUSTER_CTAS > 1 ? shared_address(&tile) % (1 << 18) : shared_address(&tile);
  const u32 start = address / 16 + (Operand::SUBTILE_BYTES / 16 << 16);
  u64 whole;  // volatile, or a loop's descriptors are all made ahead of it and crowd out the uniform registers
  asm volatile("{ .reg .u32 low; add.u32 low, %1, %2; mov.b64 %0, {low, %3}; }"
               : "=l"(whole)
               : "r"(start), "r"(offset / 16), "n"(8 * SWIZZLE_BYTES / 16 | 1 << 30));
  return whole;
}

// What one instruction reads of a tile whose rows run along the product's K dimension, as those of Q, K and P do.
template <class Operand> DEVICE u64 k_major(const Operand& tile, int step) {
  return descriptor(tile, step / 4 * Operand::SUBTILE_BYTES + step % 4 * STEP_BYTES);
}

// The same where the K dimension counts the rows, as for V.
template <class Operand> DEVICE u64 mn_major(const Operand& tile, int step, int first_subtile = 0) {
  return descriptor(tile, first_subtile * Operand::SUBTILE_BYTES + step * 16 * SWIZZLE_BYTES);
}
