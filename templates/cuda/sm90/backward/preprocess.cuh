// The first kernel of a backward pass. A CTA takes one block of queries and one head: it works out the rows'
// statistics and their shares of the sinks' gradient, and readies the block's sums. The first CTAs also list the tiles.
#pragma once
#include "common/logits.cuh"
#include "sm90/backward/hooks.cuh"
#include "sm90/backward/order.cuh"
#include "sm90/backward/sinks.cuh"

constexpr int ROW_LANES = 8, ROWS_AT_ONCE = THREADS / ROW_LANES;

DEVICE float add_products(float sum, u32 pair, u32 other_pair) {
  const float2 a = unpack(pair), b = unpack(other_pair);
  return fmaf(a.x, b.x, fmaf(a.y, b.y, sum));
}

// This lane's share of dot(dO, O).
DEVICE float partial_delta(const Params& p, int request, int row, int head) {
  const auto* const out = reinterpret_cast<const uint4*>(p.out + request * p.out_batch_stride + row * p.out_row_stride +
                                                         head * p.out_head_stride);
  const auto* const dout = reinterpret_cast<const uint4*>(p.dout + request * p.dout_batch_stride +
                                                          row * p.dout_row_stride + head * p.dout_head_stride);
  float sum = 0;
  UNROLL for (int first = 0; first < HEAD_DIM_V / 8; first += ROW_LANES) {
    const int i = first + threadIdx.x % ROW_LANES;
    if (HEAD_DIM_V / 8 % ROW_LANES && i >= HEAD_DIM_V / 8) continue;
    const uint4 a = out[i], b = dout[i];
    sum = add_products(add_products(add_products(add_products(sum, a.x, b.x), a.y, b.y), a.z, b.z), a.w, b.w);
  }
  return sum;
}

DEVICE void write_statistics(const Params& p, const LocatedBlock& block, int head, RowStatistics& statistics) {
  constexpr int PASSES = BLOCK_QUERIES / ROWS_AT_ONCE;
  static_assert(PASSES <= ROW_LANES, "each of a row's lanes finishes the row of one pass");
  const int own_pass = threadIdx.x % ROW_LANES;
  float delta = 0;
  UNROLL for (int pass = 0; pass < PASSES; pass++) {
    // Padding reads the last row, since a branch would keep the passes' loads from being in flight together.
    const int row = block.first_row + min(pass * ROWS_AT_ONCE + threadIdx.x / ROW_LANES, block.rows - 1);
    const float sum = lanes_sum<1, ROW_LANES>(partial_delta(p, block.request_index, row, head));
    if (pass == own_pass) delta = sum;
  }
  if (own_pass >= PASSES) return;

  const int index = own_pass * ROWS_AT_ONCE + threadIdx.x / ROW_LANES;
  const i64 at = block.request_index * p.lse_batch_stride + head * p.lse_head_stride + block.first_row + index;
  float lse = index < block.rows ? p.lse[at] * LOG2_E : minus_infinity();
  const bool counts = lse != minus_infinity();
  const float dlse = counts && p.dlse ? p.dlse[at] : 0;
  delta -= dlse;
  u16 sink_weight = 0;
  if (counts && p.sinks) p.dsinks[at] = sink_share(p, exp2_approx(sink_of(p, head) - lse), delta, dlse, sink_weight);
  statistics.sink_weights[index] = sink_weight;
  if constexpr (HOOKED) {
    const int token = block.index * BLOCK_QUERIES + index;
    statistics.at(CEILING, index) = counts ? find_ceiling(p, block, token, head, lse) : minus_infinity();
  }
  statistics.at(LSE, index) = counts ? lse : -minus_infinity();
  statistics.at(MINUS_DELTA, index) = counts ? -delta : 0;
}

// Unless it is told how many CTAs should fit, ptxas spills to fit one more.
extern "C" __global__ __launch_bounds__(THREADS, 3) void backward_preprocess(const __grid_constant__ Params p) {
  pdl_wait();
  pdl_launch_dependents();
  if (blockIdx.x < p.batch && threadIdx.x < WARP) list_tiles(p, blockIdx.x);
  clear_sink_sums<THREADS>(p);

  const Scratch scratch{p};
  const int number = blockIdx.x / p.heads, head = blockIdx.x % p.heads;
  const LocatedBlock block = LocatedBlock::of_queries(p, number);
  if (!block.rows) return;
  write_statistics(p, block, head, scratch.statistics(number, head));
  if (p.clears_sums) {
    float4* const sums = reinterpret_cast<float4*>(&scratch.query_sums(number, head));
    UNROLL for (int i = 0; i < sizeof(QuerySums) / sizeof(float4); i += THREADS) sums[i + threadIdx.x] = {};
  } else if (threadIdx.x == 0) {
    scratch.semaphores(number, head) = {};
  }
}
