// The sinks' gradient is minus the sum, over all rows, of the sink's probability times delta.
//
// Delta comes of the rounded output, and that sum would pile its error up. But a row's dS, with that of its sink, adds
// up to dLSE plus what delta lacks. So the consumers sum their dS before they round it, the last kernel subtracts those
// sums, and the first gives each row the rest of its share. A row's weight in that correction is its sink's
// probability, of which 16 bits suffice.
//
// Under a soft cap a consumer never has the softmax's own dS. `p.sink_groups` is then 0, and nothing is corrected.
#pragma once
#include "sm90/backward/scratch.cuh"

DEVICE float sink_share(const Params& p, float sink_p, float delta, float dlse, u16& weight) {
  const u32 rounded = pack<Type::bf16>(p.sink_groups ? sink_p : 0, 0);
  weight = rounded;
  return unpack_bf16(rounded).x * fmaf(sink_p, delta, dlse) - sink_p * delta;
}

// By the whole grid, whose CTAs have COUNT threads.
template <int COUNT> DEVICE void clear_sink_sums(const Params& p) {
  float4* const sums = reinterpret_cast<float4*>(&Scratch{p}.sink_sums(0, 0));
  const i64 count = i64(p.heads) * p.sink_groups * (sizeof(SinkSums) / sizeof(float4));
  ROLLED for (i64 i = i64(blockIdx.x) * COUNT + threadIdx.x; i < count; i += i64(gridDim.x) * COUNT) sums[i] = {};
}

// Only this thread adds to its word, so the order is the same on every run.
DEVICE void add_to_sink_sums(const Params& p, const Tile& tile, int group, int head, float sum) {
  const Scratch scratch{p};
  const int number = scratch.key_groups().first(tile.request_index) + tile.index * KEY_GROUPS + group;
  atomicAdd(&scratch.sink_sums(number, head).of[threadIdx.x % WARPGROUP], sum);
}

// By one CTA, with a word of shared memory for each warp. The result joins the share of the head's first row.
template <int COUNT> DEVICE void gather_sink_sums(const Params& p, int head) {
  extern __shared__ float of_warps[];
  const float4* const sums = reinterpret_cast<const float4*>(&Scratch{p}.sink_sums(0, head));
  float total = 0;
#pragma unroll 4
  for (int i = threadIdx.x; i < p.sink_groups * int(sizeof(SinkSums) / sizeof(float4)); i += COUNT) {
    total += (sums[i].x + sums[i].y) + (sums[i].z + sums[i].w);
  }
  of_warps[threadIdx.x / WARP] = lanes_sum<1, WARP>(total);
  __syncthreads();
  if (threadIdx.x) return;
  float share = p.dsinks[head * p.lse_head_stride];
  UNROLL for (int warp = 0; warp < COUNT / WARP; warp++) share -= of_warps[warp];
  p.dsinks[head * p.lse_head_stride] = share;
}
