// The last kernel of a backward pass rounds the float32 sums to their tensors. A CTA takes one block of queries and one
// head. Where parts of the heads share a KV head, further CTAs take one group of keys and one KV head each.
#pragma once
#include "ptx/math.cuh"
#include "sm90/backward/sinks.cuh"

// Eight columns of two rows of a chunk, which four adjacent threads of the accumulator held.
class Strip {
 public:
  DEVICE void add(const Chunk& chunk) {
    UNROLL for (int i = 0; i < 4; i++) {
      const float4 x = chunk.at[column() / 8][quad() * 4 + i];
      sums_[0][2 * i] += x.x, sums_[0][2 * i + 1] += x.y, sums_[1][2 * i] += x.z, sums_[1][2 * i + 1] += x.w;
    }
  }

  // `corner` is the chunk's first element, and `rows` and `columns` count from there.
  DEVICE void store(u16* corner, i64 row_stride, int rows, int columns, float factor) const {
    UNROLL for (int half = 0; half < 2; half++) {
      const int row = quad() / 8 * 16 + quad() % 8 + half * 8;
      const auto pair = [&](int i) { return pack<Q_TYPE>(sums_[half][i] * factor, sums_[half][i + 1] * factor); };
      if (row >= rows || column() >= columns) continue;
      *reinterpret_cast<uint4*>(corner + row * row_stride + column()) = {pair(0), pair(2), pair(4), pair(6)};
    }
  }

 private:
  static_assert(THREADS * 16 == Chunk::SIDE * Chunk::SIDE, "a CTA takes a chunk at a time");
  DEVICE static int quad() { return threadIdx.x / 8; }
  DEVICE static int column() { return threadIdx.x % 8 * 8; }

  float sums_[2][8] = {};
};

// A contiguous tensor of ([batch,] rows, heads, COLUMNS).
template <int COLUMNS> struct Gradient {
  u16* data;
  const int* starts;  // of packed requests
  int rows, heads;

  DEVICE i64 row_stride() const { return i64(heads) * COLUMNS; }

  DEVICE void store(const Strip& strip, const LocatedBlock& block, int head, int down, int across, float factor) const {
    const int row = down * Chunk::SIDE, column = across * Chunk::SIDE;
    const i64 first_row = (starts ? 0 : i64(block.request_index) * rows) + block.first_row + row;
    strip.store(data + first_row * row_stride() + head * COLUMNS + column, row_stride(), block.rows - row,
                COLUMNS - column, factor);
  }

  // The whole grid clears the rows before and after all packed requests.
  DEVICE void clear_margins(int batch) const {
    if (!starts) return;
    const i64 per_row = row_stride() / 8, gap = starts[0] * per_row, resume = starts[batch] * per_row;
    const i64 count = gap + rows * per_row - resume;
    ROLLED for (i64 i = i64(blockIdx.x) * THREADS + threadIdx.x; i < count; i += i64(gridDim.x) * THREADS) {
      reinterpret_cast<uint4*>(data)[i < gap ? i : i - gap + resume] = {};
    }
  }
};

DEVICE void store_queries(const Params& p, const Gradient<HEAD_DIM>& dq, int number, int head) {
  const Scratch scratch{p};
  const LocatedBlock block = LocatedBlock::of_queries(p, number);
  if (!block.rows) return;
  Strip strips[DQ_CHUNKS];
  if (contains(blocks_that_see(p, block.request, {0, MAX_INT}), block.index)) {  // or no tile has written the sums
    UNROLL for (int i = 0; i < DQ_CHUNKS; i++) strips[i].add(scratch.query_sums(number, head).dq[i]);
  }
  UNROLL for (int i = 0; i < DQ_CHUNKS; i++) {
    dq.store(strips[i], block, head, i / DQ_CHUNKS_ACROSS, i % DQ_CHUNKS_ACROSS, p.scale);
  }
}

DEVICE void store_keys(const Params& p, const Gradient<HEAD_DIM>& dk, const Gradient<HEAD_DIM_V>& dv, int number,
                       int kv_head) {
  const LocatedBlock group = LocatedBlock::of_keys(p, number);
  if (!group.rows) return;
  const int parts = p.parts / dk.heads;
  const KeySums* const sums = &Scratch{p}.key_sums(number, kv_head * parts);
  ROLLED for (int i = 0; i < DV_CHUNKS + DK_CHUNKS; i++) {
    Strip strip;
    for (int part = 0; part < parts; part++) strip.add(i < DV_CHUNKS ? sums[part].dv[i] : sums[part].dk[i - DV_CHUNKS]);
    if (i < DV_CHUNKS) dv.store(strip, group, kv_head, 0, i, 1);
    else dk.store(strip, group, kv_head, 0, i - DV_CHUNKS, p.scale);
  }
}

extern "C" __global__ __launch_bounds__(THREADS) void backward_postprocess(const __grid_constant__ Params p) {
  pdl_wait();
  pdl_launch_dependents();
  const int kv_heads = p.heads / p.group_size;
  const Gradient<HEAD_DIM> dq{p.dq, p.cu_seqlens_q, p.q_rows, p.heads}, dk{p.dk, p.cu_seqlens_k, p.k_rows, kv_heads};
  const Gradient<HEAD_DIM_V> dv{p.dv, p.cu_seqlens_k, p.k_rows, kv_heads};

  if (p.sink_groups && blockIdx.x < p.heads) gather_sink_sums<THREADS>(p, blockIdx.x);
  const int index = blockIdx.x - p.query_blocks * p.heads;
  if (index < 0) store_queries(p, dq, blockIdx.x / p.heads, blockIdx.x % p.heads);
  else store_keys(p, dk, dv, index / kv_heads, index % kv_heads);

  dq.clear_margins(p.batch);
  dk.clear_margins(p.batch);
  dv.clear_margins(p.batch);
}
