// The five products of a step. Each is issued as one wgmma group, and none is waited for here.
#pragma once
#include "ptx/wgmma_transposed.cuh"
#include "sm90/backward/shared.cuh"
#include "sm90/descriptors.cuh"

constexpr int STEP_DEPTH = 16;  // along K, of one wgmma

// A consumer's first columns of V, as far as it has registers to spare. They then cost no shared-memory bandwidth.
struct HeldValues {
  u32 steps[larger(HELD_STEPS, 1)][4];

  DEVICE void load(const ValueBuffer& values) {
    UNROLL for (int i = 0; i < HELD_STEPS; i++) ldmatrix(steps[i], matrix_address(values, i));
  }
};

// S^T = K Q^T
DEVICE void gemm_s(float* s, const KeyBuffer& keys, const QueryBuffer& queries) {
  wgmma_fence();
  wgmma_ss<BLOCK_QUERIES, false>(s, k_major(keys, 0), k_major(queries, 0));
  UNROLL for (int i = 1; i < DK_COLUMNS / STEP_DEPTH; i++) {
    wgmma_ss<BLOCK_QUERIES, true>(s, k_major(keys, i), k_major(queries, i));
  }
  wgmma_commit();
}

// dP^T += V dO^T. This and gemm_dq end a consumer's turn: they call `hand_over` EARLY_STEPS before their end.
template <class HandOver> DEVICE void gemm_dp(float* dp, const HeldValues& held, const ValueBuffer& values,
                                              const DoutBuffer& douts, HandOver hand_over) {
  constexpr int STEPS = DV_COLUMNS / STEP_DEPTH;
  wgmma_fence();
  UNROLL for (int i = 0; i < STEPS; i++) {
    if (i == STEPS - EARLY_STEPS) hand_over();
    if (i < HELD_STEPS) wgmma_rs<BLOCK_QUERIES, Major::k>(dp, held.steps[i], k_major(douts, i));
    else wgmma_ss<BLOCK_QUERIES, true>(dp, k_major(values, i), k_major(douts, i));
  }
  wgmma_commit();
  if constexpr (!EARLY_STEPS) hand_over();
}

// dV += P^T dO, and dK += dS^T Q
template <int COLUMNS, class Buffer> DEVICE void gemm_sum(float* sum, u32* transposed, const Buffer& rows) {
  fence_operands<COLUMNS / 2>(sum);
  fence_operands<BLOCK_QUERIES / 4>(transposed);
  wgmma_fence();
  UNROLL for (int i = 0; i < BLOCK_QUERIES / STEP_DEPTH; i++) {
    wgmma_rs<COLUMNS>(sum, transposed + 4 * i, mn_major(rows, i));
  }
  wgmma_commit();
}

// One chunk of dQ = dS K, over all groups of the tile's keys.
template <class HandOver>
DEVICE void gemm_dq(float* dq, const DsBuffer* ds, const KeyBuffer* keys, int chunk, HandOver hand_over) {
  constexpr int STEPS = TILE_KEYS / STEP_DEPTH, GROUP_STEPS = GROUP_KEYS / STEP_DEPTH;
  wgmma_fence();
  UNROLL for (int i = 0; i < STEPS; i++) {
    if (i == STEPS - EARLY_STEPS) hand_over();
    const u64 a = mn_major(ds[i / GROUP_STEPS], i % GROUP_STEPS, chunk / DQ_CHUNKS_ACROSS);
    const u64 b = mn_major(keys[i / GROUP_STEPS], i % GROUP_STEPS, chunk % DQ_CHUNKS_ACROSS);
    if (i == 0) wgmma_ss_transposed<false>(dq, a, b);
    else wgmma_ss_transposed<true>(dq, a, b);
  }
  wgmma_commit();
  if constexpr (!EARLY_STEPS) hand_over();
}

// Waits until all but the last PENDING products have ended, of which this is one.
template <int PENDING, int COUNT> DEVICE void wait_for(float (&product)[COUNT]) {
  wgmma_wait<PENDING>();
  fence_operands<COUNT>(product);
}
