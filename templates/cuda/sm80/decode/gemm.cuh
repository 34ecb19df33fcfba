// The two products of decode, on mma.sync and transposed: S^T = K Q^T and O^T += V^T P^T. The queries are thus the N
// dimension, so a few query rows are padded to 8, and not to wgmma's 64.
//
// ldmatrix moves pairs of bytes, so over an fp8 cache a lane gets four adjacent numbers where mma expects two here and
// two there. The queries are loaded in that same order, and the outputs are put straight when they are stored.
#pragma once
#include "ptx/memory.cuh"
#include "ptx/mma.cuh"
#include "ptx/warp.cuh"
#include "sm80/decode/shared.cuh"

constexpr bool UPCASTS = KV_TYPE == Type::e4m3;
constexpr int QK_STEPS = ceil_div(HEAD_DIM, 16), PV_STEPS = ceil_div(HEAD_DIM_V, 16);
constexpr int STEPS_PER_LOAD = UPCASTS ? 2 : 1;  // one ldmatrix takes 32 bytes of each of 16 keys

// Eight query rows as mma's B operand.
struct QFragment {
  u32 steps[QK_STEPS][2];
  float inverse_scale = 1;  // a power of two that the products must be multiplied by

  // `row` is the address of row lane / 4.
  DEVICE void load(const char* row) {
    UNROLL for (int step = 0; step < QK_STEPS; step++) {
      UNROLL for (int half = 0; half < 2; half++) {
        const int column = 16 * step + (UPCASTS ? lane() % 4 * 4 + 2 * half : 8 * half + lane() % 4 * 2);
        if (16 * step + 8 * half >= HEAD_DIM) steps[step][half] = 0;
        else if constexpr (Q_TYPE == Type::e4m3) steps[step][half] = reinterpret_cast<const u16*>(row)[column / 2];
        else steps[step][half] = reinterpret_cast<const u32*>(row)[column / 2];
      }
    }
  }

  DEVICE void convert() {
    if constexpr (Q_TYPE == Type::e4m3) {
      UNROLL for (auto& step : steps) UNROLL for (u32& pair : step) pair = upcast_to_f16(pair, 0);
    } else if constexpr (Q_TYPE != OPERAND) {
      // bfloat16 has the wider range, so each row is scaled to put its largest number just below 2^15.
      float largest = 0x1p-100f;
      UNROLL for (auto& step : steps) UNROLL for (u32 pair : step) {
        largest = fmaxf(largest, fmaxf(fabsf(unpack_bf16(pair).x), fabsf(unpack_bf16(pair).y)));
      }
      inverse_scale = __uint_as_float(__float_as_uint(lanes_max<1, 4>(largest)) & 0x7f800000) * 0x1p-14f;
      const float factor = reciprocal_approx(inverse_scale);
      UNROLL for (auto& step : steps) UNROLL for (u32& pair : step) {
        pair = pack<OPERAND>(unpack_bf16(pair).x * factor, unpack_bf16(pair).y * factor);
      }
    }
  }
};

// Gives keys lane / 4 and 8 further on, by the query rows 2 (lane % 4) and the next.
template <int FRAGMENTS, class Keys>
DEVICE void gemm_qk(float (&scores)[FRAGMENTS][4], const Keys& keys, const QFragment (&queries)[FRAGMENTS]) {
  float chains[FRAGMENTS][2][4] = {};  // two independent sums, to halve the latency
  u32 m[4];
  UNROLL for (int step = 0; step < QK_STEPS; step++) {
    if (step % STEPS_PER_LOAD == 0) ldmatrix(m, keys.chunk(lane() % 16, step / STEPS_PER_LOAD * 2 + lane() / 16));
    const u32 upper = m[step % 2 * 2], lower = m[step % 2 * 2 + 1];
    const u32 upcast[4] = {upcast_to_f16(upper, 0), upcast_to_f16(lower, 0), upcast_to_f16(upper, 1),
                           upcast_to_f16(lower, 1)};
    UNROLL for (int n = 0; n < FRAGMENTS; n++) {
      mma<OPERAND>(chains[n][step % 2], UPCASTS ? upcast : m, queries[n].steps[step]);
    }
  }
  UNROLL for (int n = 0; n < FRAGMENTS; n++) {
    UNROLL for (int i = 0; i < 4; i++) scores[n][i] = chains[n][0][i] + chains[n][1][i];
  }
}

// The column of the output that `output[n][step][i]` holds.
DEVICE int output_column(int step, int i) {
  return 16 * step + (UPCASTS ? lane() / 4 * 2 + i / 2 : lane() / 4 + i / 2 * 8);
}

template <int FRAGMENTS, class Values>
DEVICE void gemm_pv(float (&output)[FRAGMENTS][PV_STEPS][4], const Values& values, const u32 (&probs)[FRAGMENTS][2]) {
  u32 m[4];
  UNROLL for (int step = 0; step < PV_STEPS; step++) {
    if (step % STEPS_PER_LOAD == 0) {
      ldmatrix_trans(m, values.chunk(lane() % 16, step / STEPS_PER_LOAD * 2 + lane() / 16));
    }
    // In fp8, a register holds two columns of two keys. Bring each column's two keys together.
    const u32 early = __byte_perm(m[step % 2 * 2], 0, 0x3120), late = __byte_perm(m[step % 2 * 2 + 1], 0, 0x3120);
    const u32 upcast[4] = {upcast_to_f16(early, 0), upcast_to_f16(early, 1), upcast_to_f16(late, 0),
                           upcast_to_f16(late, 1)};
    const u32 plain[4] = {m[0], m[2], m[1], m[3]};
    UNROLL for (int n = 0; n < FRAGMENTS; n++) mma<OPERAND>(output[n][step], UPCASTS ? upcast : plain, probs[n]);
  }
}
