// The two products of one warp, on mma.sync. Each ldmatrix of keys or values feeds all of the warp's fragments.
#pragma once
#include "ptx/memory.cuh"
#include "ptx/mma.cuh"
#include "sm80/prefill/shared.cuh"

constexpr int QK_STEPS = ceil_div(HEAD_DIM, 16);

using Scores = float[FRAGMENTS][BLOCK_KEYS / 2];
using Probs = u32[FRAGMENTS][4];
using Outputs = float[FRAGMENTS][OUTPUT_COLUMNS / 2];

// The four registers of an accumulator that hold its columns from 8 x `index` on.
DEVICE auto& eight_columns(float* accumulator, int index) {
  return *reinterpret_cast<float (*)[4]>(accumulator + 4 * index);
}

// This lane's addresses for ldmatrix to read 16 rows by 16 columns. Registers 0 and 1 get the left half, as mma wants
// of A and of a transposed B, or the upper half, as it wants of B.
template <class Tile, bool UPPER_FIRST = false> class Squares {
 public:
  DEVICE explicit Squares(const Tile& tile, int first_row = 0)
      : first_(UPPER_FIRST ? tile.chunk(lane() / 16 * 8 + lane() % 8, lane() / 8 % 2)
                           : tile.chunk(lane() % 16, lane() / 16)) {
    first_ += first_row * SWIZZLE_BYTES;
  }

  DEVICE u32 at(int down, int across) const {
    return (first_ ^ across % 4 * STEP_BYTES) + across / 4 * Tile::SUBTILE_BYTES + down * 16 * SWIZZLE_BYTES;
  }

 private:
  u32 first_;
};

DEVICE Squares<QueryTile> squares_of_warp(const QueryTile& tile) {
  return Squares<QueryTile>(tile, fresh_thread() / WARP * WARP_ROWS);
}

// The first HELD_STEPS of 16 columns stay in registers. The others are read again for each block.
struct Queries {
  const QueryTile& tile;
  u32 held[larger(HELD_STEPS, 1)][FRAGMENTS][4];

  DEVICE explicit Queries(const QueryTile& tile) : tile(tile) {
    const auto squares = squares_of_warp(tile);
    UNROLL for (int step = 0; step < HELD_STEPS; step++) {
      UNROLL for (int f = 0; f < FRAGMENTS; f++) ldmatrix(held[step][f], squares.at(f, step));
    }
  }
};

// `meanwhile` is called once the first products are under way.
template <class F> DEVICE void gemm_qk(Scores& scores, const Queries& queries, const KeyBlock& keys, F meanwhile) {
  const Squares<KeyBlock, true> squares(keys);
  const auto of_queries = squares_of_warp(queries.tile);
  UNROLL for (auto& fragment : scores) UNROLL for (float& score : fragment) score = 0;
  UNROLL for (int step = 0; step < QK_STEPS; step++) {
    u32 a[FRAGMENTS][4], b[4];
    UNROLL for (int f = 0; f < FRAGMENTS; f++) if (step >= HELD_STEPS) ldmatrix(a[f], of_queries.at(f, step));
    UNROLL for (int n = 0; n < BLOCK_KEYS / 8; n++) {
      if (n % 2 == 0) ldmatrix(b, squares.at(n / 2, step));
      UNROLL for (int f = 0; f < FRAGMENTS; f++) {
        mma<QK_TYPE>(eight_columns(scores[f], n), step < HELD_STEPS ? queries.held[step][f] : a[f], b + n % 2 * 2);
      }
    }
    if (step == smaller(1, QK_STEPS - 1)) meanwhile();
  }
}

// `find_probs(probs, step)` gives P for 16 keys, which it computes beside the products of the 16 before.
template <class F> DEVICE void gemm_pv(Outputs& output, const ValueBlock& values, F find_probs) {
  constexpr int STEPS = BLOCK_KEYS / 16;
  const Squares<ValueBlock> squares(values);
  Probs probs[STEPS];
  u32 b[4];
  ldmatrix_trans(b, squares.at(0, 0));
  find_probs(probs[0], 0);
  UNROLL for (int step = 0; step < STEPS; step++) {
    if constexpr (HEAD_DIM_V > 64) scheduling_barrier();  // or ptxas goes further ahead, and spills
    if (step + 1 < STEPS) find_probs(probs[step + 1], step + 1);
    UNROLL for (int n = 0; n < HEAD_DIM_V / 8; n++) {
      if (n % 2 == 0 && n > 0) ldmatrix_trans(b, squares.at(step, n / 2));
      UNROLL for (int f = 0; f < FRAGMENTS; f++)
          mma<P_TYPE>(eight_columns(output[f], n), probs[step][f], b + n % 2 * 2);
    }
    if (step + 1 < STEPS) ldmatrix_trans(b, squares.at(step + 1, 0));
  }
}
