// Multiplies each head of a few tokens by its weights, which have a row for each output. See docs/design/narrow.md.
//
// The weights go to registers while the predecessor runs. The tokens are mma's columns, and a warp takes a quarter of
// the inputs.
#pragma once
#include "ptx/math.cuh"
#include "ptx/mma.cuh"
#include "ptx/warp.cuh"

// A sum may take its terms in any order. So of every 32 inputs, a lane has a chunk of eight that lie together.
constexpr int WARPS = THREADS / WARP, CHUNKS = MAX_INPUTS / WARPS / 32, SLICES = CTA_OUTPUTS / 4;
static_assert(SLICES == 8 && CTA_TOKENS * SLICES == THREADS, "a slice for each row of an mma, and one for each thread");

struct Shared {
  float4 sums[WARPS][CTA_TOKENS][SLICES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the recipe asks for too little shared memory");

DEVICE void load_chunks(uint4 (&to)[CHUNKS], const char* row) {
  const uint4* const first = reinterpret_cast<const uint4*>(row) + threadIdx.x / WARP * 4 * CHUNKS + lane() % 4;
  UNROLL for (int i = 0; i < CHUNKS; i++) to[i] = first[4 * i];
}

DEVICE void add_product(float (&sums)[4], uint4 upper, uint4 lower, uint4 x) {
  const u32 a[2][4] = {{upper.x, lower.x, upper.y, lower.y}, {upper.z, lower.z, upper.w, lower.w}};
  const u32 b[2][2] = {{x.x, x.y}, {x.z, x.w}};
  UNROLL for (int i = 0; i < 2; i++) mma<TYPE>(sums, a[i], b[i]);
}

// The grid is (outputs, heads, tokens). With four CTAs to an SM, one has the registers to wait beside the narrow
// kernel.
extern "C" __global__ __launch_bounds__(THREADS, 4) void project(const __grid_constant__ Params p) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  const int first_output = blockIdx.x * CTA_OUTPUTS, first_token = blockIdx.z * CTA_TOKENS;
  pdl_launch_dependents();
  uint4 weights[4][CHUNKS], x[CTA_TOKENS / 8][CHUNKS];
  UNROLL for (int i = 0; i < 4; i++) {
    const int output = first_output + lane() / 4 * 4 + i;
    load_chunks(weights[i], p.weights + blockIdx.y * p.weights_head_stride + output * p.weights_row_stride);
  }
  pdl_wait();
  UNROLL for (int tile = 0; tile < CTA_TOKENS / 8; tile++) {
    const int token = min(first_token + 8 * tile + lane() / 4, p.tokens - 1);
    load_chunks(x[tile], p.x + token * p.x_token_stride + blockIdx.y * p.x_head_stride);
  }
  UNROLL for (int tile = 0; tile < CTA_TOKENS / 8; tile++) {
    float sums[2][4] = {};
    UNROLL for (int i = 0; i < CHUNKS; i++) UNROLL for (int n = 0; n < 2; n++) {
      add_product(sums[n], weights[2 * n][i], weights[2 * n + 1][i], x[tile][i]);
    }
    UNROLL for (int i = 0; i < 2; i++) {
      float4& slice = shared.sums[threadIdx.x / WARP][8 * tile + lane() % 4 * 2 + i][lane() / 4];
      slice = {sums[0][i], sums[0][2 + i], sums[1][i], sums[1][2 + i]};
    }
  }
  __syncthreads();

  const int row = threadIdx.x / SLICES, slice = threadIdx.x % SLICES, token = first_token + row;
  float4 sum = {};
  UNROLL for (const auto& of_warp : shared.sums) add_scaled(sum, 1, of_warp[row][slice]);
  char* const out = p.out + token * p.out_token_stride + blockIdx.y * p.out_head_stride + 2 * first_output;
  if (token < p.tokens) reinterpret_cast<uint2*>(out)[slice] = {pack<TYPE>(sum.x, sum.y), pack<TYPE>(sum.z, sum.w)};
}
