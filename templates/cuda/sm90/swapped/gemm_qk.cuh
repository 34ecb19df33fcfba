// S^T = K Q^T for one block, with a key to a row. `midway` is called when the tensor cores are about to fall idle.
#pragma once
#include "sm90/query_scales.cuh"
#include "sm90/swapped/shared.cuh"

// With fp8 queries, the tensor cores take both sides as they are. Each part of a key has a descale of its own.
template <class AnyKeys, class Midway> DEVICE void gemm_qk_fp8(float* scores, const Shared& shared, const AnyKeys& keys,
                                                               const QueryScales& scales, Midway midway) {
  constexpr int NOPE_STEPS = NOPE_DIM / STEP_BYTES;
  float rope[FRAGMENT];
  if constexpr (LOADER == Loader::gather) fence_proxy_async();
  wgmma_fence();
  wgmma_ss<TILE_ROWS, false>(scores, k_major(keys.nope, 0), k_major(shared.queries, 0));
  UNROLL for (int step = 1; step < NOPE_STEPS; step++) {
    wgmma_ss<TILE_ROWS, true>(scores, k_major(keys.nope, step), k_major(shared.queries, step));
  }
  wgmma_ss<TILE_ROWS, false>(rope, k_major(keys.rope, 0), k_major(shared.queries, NOPE_STEPS));
  wgmma_ss<TILE_ROWS, true>(rope, k_major(keys.rope, 1), k_major(shared.queries, NOPE_STEPS + 1));
  wgmma_commit();
  midway();
  wgmma_wait<0>();
  fence_operands<FRAGMENT>(scores);
  fence_operands<FRAGMENT>(rope);
  UNROLL for (int i = 0; i < FRAGMENT; i++) scores[i] = fmaf(scores[i], scales.nope, rope[i] * scales.rope);
}

// 64 fp8 channels of this thread's two keys, which make four steps of wgmma. The last group is the RoPE part.
struct KeyGroup {
  static constexpr int COUNT = (NOPE_DIM + ROPE_DIM) / 64;

  u32 fours[2][4];
  float scales[2];

  DEVICE void load(const Block& keys, int group) {
    const int key = matrix_row(), half = lane() / 16;
    UNROLL for (int i = 0; i < 2; i++) {
      ldmatrix(fours[i], group < COUNT - 1 ? keys.nope_chunk(key, 2 * group + i, half) : keys.rope_chunk(key, i, half));
      if (group % 2 == 0) scales[i] = keys.scale(fragment_row(i), 64 * group);
    }
  }

  DEVICE void upcast(u32 (&to)[4][4]) const {
    UNROLL for (int step = 0; step < 4; step++) {
      UNROLL for (int i = 0; i < 4; i++) {
        to[step][i] = Block::upcast(fours[step / 2][step % 2 * 2 + i % 2], i / 2, scales[i % 2], scales[i % 2]);
      }
    }
  }
};

// With 16-bit queries, one group is upcast while the tensor cores have the one before.
template <class Midway>
DEVICE void gemm_qk_upcast(float* scores, const Shared& shared, const Block& keys, Midway midway) {
  UNROLL for (int i = 0; i < FRAGMENT; i++) scores[i] = 0;
  u32 operands[2][4][4];
  KeyGroup next;
  next.load(keys, 0);
  UNROLL for (int group = 0; group < KeyGroup::COUNT; group++) {
    auto& operand = operands[group % 2];
    const KeyGroup loaded = next;
    if (group + 1 < KeyGroup::COUNT - INDICES) next.load(keys, group + 1);
    if (group >= 2) wgmma_wait<1>();
    if (INDICES && group == KeyGroup::COUNT - 1) {
      UNROLL for (int step = 0; step < 4; step++)
          ldmatrix(operand[step], keys.rope_chunk(matrix_row(), step, lane() / 16));
    } else {
      loaded.upcast(operand);
    }
    fence_operands<16>(operand[0]);
    if (group == 0) fence_operands<FRAGMENT>(scores);
    wgmma_fence();
    UNROLL for (int step = 0; step < 4; step++) {
      wgmma_rs<TILE_ROWS, Major::k>(scores, operand[step], k_major(shared.queries, 4 * group + step));
    }
    wgmma_commit();
    if (group == KeyGroup::COUNT - 3) midway();
  }
  wgmma_wait<0>();
  fence_operands<FRAGMENT>(scores);
}
