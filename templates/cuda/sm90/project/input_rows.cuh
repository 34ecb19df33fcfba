// Multiplies each head of a few tokens by its weights, which have a row for each input. See docs/design/narrow.md.
//
// The weights go to shared memory while the predecessor runs. The tokens are mma's rows, and a warp takes 16 outputs.
#pragma once
#include "ptx/cp_async.cuh"
#include "ptx/math.cuh"
#include "ptx/mma.cuh"
#include "ptx/warp.cuh"

static_assert(CTA_OUTPUTS == THREADS / WARP * 16);

// A chunk is eight numbers. One more to each row spreads the rows over the banks.
struct Shared {
  uint4 weights[MAX_INPUTS][CTA_OUTPUTS / 8 + 1];
  uint4 x[CTA_TOKENS][MAX_INPUTS / 8 + 1];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the recipe asks for too little shared memory");

// Each row has LANES threads, for its first `chunks`.
template <int LANES, int WIDTH>
DEVICE void load_rows(uint4 (*to)[WIDTH], const char* from, i64 stride, int rows, int chunks) {
  const int chunk = threadIdx.x % LANES;
  from += threadIdx.x / LANES * stride + 16 * chunk;
  ROLLED for (int row = threadIdx.x / LANES; row < rows && chunk < chunks; row += THREADS / LANES) {
    cp_async_16<false>(shared_address(&to[row][chunk]), from, true);
    from += THREADS / LANES * stride;
  }
}

// The grid is (outputs, heads, tokens).
extern "C" __global__ __launch_bounds__(THREADS) void project(const __grid_constant__ Params p) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  const int warp = threadIdx.x / WARP, first_token = blockIdx.z * CTA_TOKENS;
  const int tokens = min(p.tokens - first_token, CTA_TOKENS), column_bytes = 2 * CTA_OUTPUTS * blockIdx.x;
  pdl_launch_dependents();
  const char* const weights = p.weights + blockIdx.y * p.weights_head_stride + column_bytes;
  load_rows<CTA_OUTPUTS / 8>(shared.weights, weights, p.weights_row_stride, p.inputs, CTA_OUTPUTS / 8);
  const char* const x = p.x + first_token * p.x_token_stride + blockIdx.y * p.x_head_stride;
  pdl_wait();
  load_rows<round_up(MAX_INPUTS / 8, WARP)>(shared.x, x, p.x_token_stride, tokens, p.inputs / 8);
  char* const out = p.out + first_token * p.out_token_stride + blockIdx.y * p.out_head_stride + column_bytes;
  cp_async_wait_all();
  __syncthreads();

  // Rows past the last token hold anything, which reaches no other row.
  ROLLED for (int first = 0; first < tokens; first += 16) {
    float sums[2][4] = {};
    ROLLED for (int input = 0; input < p.inputs; input += 64) UNROLL for (int step = 0; step < 4; step++) {
      u32 a[4], b[4];
      ldmatrix(a, shared_address(&shared.x[first + lane() % 16][input / 8 + 2 * step + lane() / 16]));
      ldmatrix_trans(b, shared_address(&shared.weights[input + 16 * step + lane() % 16][2 * warp + lane() / 16]));
      UNROLL for (int n = 0; n < 2; n++) mma<TYPE>(sums[n], a, b + 2 * n);
    }
    UNROLL for (int half = 0; half < 2; half++) {
      const int token = first + 8 * half + lane() / 4;
      u32* const pairs = reinterpret_cast<u32*>(out + token * p.out_token_stride) + 8 * warp + lane() % 4;
      if (token < tokens)
        UNROLL for (int n = 0; n < 2; n++) pairs[4 * n] = pack<TYPE>(sums[n][2 * half], sums[n][2 * half + 1]);
    }
    __syncwarp();
  }
}
