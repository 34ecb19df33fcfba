// The two products of a decode step. Keys are their rows and queries their columns, so that a few query rows are padded
// to 8, an octet, and not to 64.
//
// ldmatrix moves pairs of bytes, so over an fp8 cache a lane gets four adjacent numbers where mma expects two here and
// two there. The queries are loaded in that same order, and the outputs are put straight when they are stored.
#pragma once
#include "ptx/memory.cuh"
#include "ptx/mma.cuh"
#include "ptx/warp.cuh"
#include "sm90/decode/shared.cuh"

constexpr bool WIDENS = CACHE == Type::e4m3;
constexpr int DEPTH_STEPS = ceil_div(HEAD_DIM, 16), OUTPUT_STEPS = ceil_div(HEAD_DIM_V, 16);
constexpr int STEPS_A_LOAD = WIDENS ? 2 : 1;  // one ldmatrix takes 32 bytes of each of 16 keys

// Eight query rows as mma's second operand.
struct QueryOctet {
  u32 steps[DEPTH_STEPS][2];
  float shrunk_by = 1;  // a power of two that the products must be multiplied by

  // `row` is the address of row lane / 4.
  DEVICE void load(const char* row) {
    UNROLL for (int step = 0; step < DEPTH_STEPS; step++) {
      UNROLL for (int half = 0; half < 2; half++) {
        const int column = 16 * step + (WIDENS ? lane() % 4 * 4 + 2 * half : 8 * half + lane() % 4 * 2);
        if (16 * step + 8 * half >= HEAD_DIM) steps[step][half] = 0;
        else if constexpr (ELEMENT == Type::e4m3) steps[step][half] = reinterpret_cast<const u16*>(row)[column / 2];
        else steps[step][half] = reinterpret_cast<const u32*>(row)[column / 2];
      }
    }
  }

  DEVICE void convert() {
    if constexpr (ELEMENT == Type::e4m3) {
      UNROLL for (auto& step : steps) UNROLL for (u32& pair : step) pair = widen_to_f16(pair, 0);
    } else if constexpr (ELEMENT != OPERAND) {
      // bfloat16 has the wider range, so each row is scaled to put its largest number just below 2^15.
      float largest = 0x1p-100f;
      UNROLL for (auto& step : steps) UNROLL for (u32 pair : step) {
        largest = fmaxf(largest, fmaxf(fabsf(unpack_bf16(pair).x), fabsf(unpack_bf16(pair).y)));
      }
      shrunk_by = __uint_as_float(__float_as_uint(lanes_max<1, 4>(largest)) & 0x7f800000) * 0x1p-14f;
      const float factor = reciprocal_approx(shrunk_by);
      UNROLL for (auto& step : steps) UNROLL for (u32& pair : step) {
        pair = pack<OPERAND>(unpack_bf16(pair).x * factor, unpack_bf16(pair).y * factor);
      }
    }
  }
};

// Gives keys lane / 4 and 8 further on, by the query rows 2 (lane % 4) and the next.
template <int OCTETS, class Keys>
DEVICE void multiply_keys(float (&scores)[OCTETS][4], const Keys& keys, const QueryOctet (&queries)[OCTETS]) {
  float chains[OCTETS][2][4] = {};  // two independent sums, to halve the latency
  u32 m[4];
  UNROLL for (int step = 0; step < DEPTH_STEPS; step++) {
    if (step % STEPS_A_LOAD == 0) load_matrices(m, keys.chunk(lane() % 16, step / STEPS_A_LOAD * 2 + lane() / 16));
    const u32 upper = m[step % 2 * 2], lower = m[step % 2 * 2 + 1];
    const u32 widened[4] = {widen_to_f16(upper, 0), widen_to_f16(lower, 0), widen_to_f16(upper, 1),
                            widen_to_f16(lower, 1)};
    UNROLL for (int n = 0; n < OCTETS; n++) {
      mma<OPERAND>(chains[n][step % 2], WIDENS ? widened : m, queries[n].steps[step]);
    }
  }
  UNROLL for (int n = 0; n < OCTETS; n++) {
    UNROLL for (int i = 0; i < 4; i++) scores[n][i] = chains[n][0][i] + chains[n][1][i];
  }
}

// The column of the output that `output[n][step][i]` holds.
DEVICE int output_column(int step, int i) {
  return 16 * step + (WIDENS ? lane() / 4 * 2 + i / 2 : lane() / 4 + i / 2 * 8);
}

template <int OCTETS, class Values> DEVICE void multiply_values(float (&output)[OCTETS][OUTPUT_STEPS][4],
                                                                const Values& values, const u32 (&weights)[OCTETS][2]) {
  u32 m[4];
  UNROLL for (int step = 0; step < OUTPUT_STEPS; step++) {
    if (step % STEPS_A_LOAD == 0) {
      load_matrices_transposed(m, values.chunk(lane() % 16, step / STEPS_A_LOAD * 2 + lane() / 16));
    }
    // In fp8, a register holds two columns of two keys. Bring each column's two keys together.
    const u32 early = __byte_perm(m[step % 2 * 2], 0, 0x3120), late = __byte_perm(m[step % 2 * 2 + 1], 0, 0x3120);
    const u32 widened[4] = {widen_to_f16(early, 0), widen_to_f16(early, 1), widen_to_f16(late, 0),
                            widen_to_f16(late, 1)};
    const u32 plain[4] = {m[0], m[2], m[1], m[3]};
    UNROLL for (int n = 0; n < OCTETS; n++) mma<OPERAND>(output[n][step], WIDENS ? widened : plain, weights[n]);
  }
}
