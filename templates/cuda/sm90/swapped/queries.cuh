// Brings a work tile's queries into shared memory. Those of 16 bits get the order in which ldmatrix deals out the fp8
// channels of a key: of each 16, first 0, 1, 4, 5, 8, 9, 12 and 13, and then the others.
#pragma once
#include "sm90/query_scales.cuh"
#include "sm90/swapped/shared.cuh"

// 16 channels of one query.
class QueryStep {
 public:
  DEVICE void load(const char* row, int step) {
    const uint4* const from = reinterpret_cast<const uint4*>(row) + step * CHUNKS;
    UNROLL for (int i = 0; i < CHUNKS; i++) chunks_[i] = from[i];
  }

  template <bool REORDERS> DEVICE void store(Shared& shared, int row, int step, float factor) const {
    if constexpr (Q_TYPE == Type::e4m3) return store_chunk(shared.queries.chunk(row, step), chunks_[0]);
    const u32* const words = reinterpret_cast<const u32*>(chunks_);
    u32 pairs[8];
    UNROLL for (int i = 0; i < 8; i++) {
      pairs[REORDERS ? i % 2 * 4 + i / 2 : i] = INDICES ? words[i] : scaled_pair<OPERAND>(words[i], factor);
    }
    UNROLL for (int half = 0; half < 2; half++) {
      const u32* const four = pairs + 4 * half;
      store_chunk(shared.queries.chunk(row, 2 * step + half), {four[0], four[1], four[2], four[3]});
    }
  }

 private:
  static constexpr int CHUNKS = bytes_of(Q_TYPE);
  uint4 chunks_[CHUNKS];
};

template <class AnyParams> DEVICE const char* nope_part(const AnyParams& p, const QueryRow& row) {
  if constexpr (INDICES) return row.in(p.q, p.q_batch_stride, 0, p.q_head_stride);
  else return row.in(p.qv, p.qv_batch_stride, p.qv_row_stride, p.qv_head_stride);
}

// All PV warps do this, with adjacent lanes to a query. The tile's padding gets copies of its last.
DEVICE void load_queries(const Params& p, Shared& shared, const WorkTile& work) {
  constexpr int LANES = PV_WARPS * WARP / TILE_ROWS, NOPE_STEPS = NOPE_DIM / 16, EACH = NOPE_STEPS / LANES;
  const int index = threadIdx.x % (PV_WARPS * WARP) / LANES, first = lane() % LANES;
  const QueryRow row = work.tile(p).row(index);
  const char* const nope = nope_part(p, row);
  const char* const rope =
      INDICES ? nope + 2 * NOPE_DIM : row.in(p.q, p.q_batch_stride, p.q_row_stride, p.q_head_stride);
  QueryStep steps[EACH], rope_step;
  UNROLL for (int i = 0; i < EACH; i++) steps[i].load(nope, first + i * LANES);
  rope_step.load(rope, first % 4);
  const QueryScales scales(p, work);
  UNROLL for (int i = 0; i < EACH; i++) steps[i].store<true>(shared, index, first + i * LANES, scales.nope);
  if (first < 4) rope_step.store<!INDICES>(shared, index, NOPE_STEPS + first, scales.rope);
  fence_proxy_async();
  __syncwarp();
}
