// When tiles are too few for the multiprocessors, their keys are cut into pieces. Each consumer leaves its rows in
// scratch just as its threads hold them, and the last to arrive merges them all.
#pragma once
#include "attention/logits.cuh"
#include "prefill/shared.cuh"

// How many pieces each tile may have. All of them can run at once, so scratch has a place for each thread block.
DEVICE int most_pieces(const Params& p, int tiles) { return may_cut(p) ? max(gridDim.x / u32(max(tiles, 1)), 1) : 1; }

// Narrows a tile to the piece that has this place in scratch, or says that it has no such piece. Merging a piece takes
// about as long as a block does, so the best count is near the root of the blocks.
DEVICE bool cut(Tile& tile, Cut& made, u32 place, u32 most) {
  made = {0, 1};
  if (most == 1) return true;
  const int piece = place % most, pieces = min(int(sqrtf(max(tile.blocks - 4, 1) + 0.5f)), most);
  if (piece >= pieces) return false;
  const int first = u32(tile.blocks * piece) / pieces, end = u32(tile.blocks * (piece + 1)) / pieces;
  tile.keys = {tile.keys.begin + first * BLOCK_KEYS, min(tile.keys.begin + end * BLOCK_KEYS, tile.keys.end)};
  tile.blocks = end - first;
  made = {piece, pieces, int(place) - piece};
  return true;
}

// A thread's two rows, not yet divided by their sums.
struct ThreadRows {
  float (&output)[OUTPUT_COLUMNS / 2];
  float base[2], sum[2];
};

class PieceMeeting {
 public:
  DEVICE PieceMeeting(const Params& p, const Cut& cut, int consumer) : p_(p), cut_(cut), consumer_(consumer) {}

  DEVICE void leave(const ThreadRows& rows) const {
    float4* const to = place(cut_.piece);
    UNROLL for (int i = 0; i < QUADS; i++) {
      const float* const four = rows.output + 4 * i;
      to[i * WARPGROUP] = {four[0], four[1], four[2], four[3]};
    }
    to[QUADS * WARPGROUP] = {rows.base[0], rows.base[1], rows.sum[0], rows.sum[1]};
  }

  // For one thread to call, once its whole warpgroup has left its rows. The counters before are the scheduler's and
  // the decode kernel's. A cut tile has two places or more.
  DEVICE bool arrive_last() const {
    return arrives_last(p_.counters + 1 + gridDim.x + cut_.first_place / 2 * CONSUMERS + consumer_, cut_.pieces);
  }

  // In a fixed order, so that the bits do not depend on who was last.
  DEVICE void merge_into(ThreadRows& rows) const {
    UNROLL for (float& x : rows.output) x = 0;
    UNROLL for (int half = 0; half < 2; half++) rows.base[half] = NO_KEY_YET, rows.sum[half] = 0;
    ROLLED for (int piece = 0; piece < uniform(cut_.pieces); piece++) add(rows, place(piece));
  }

 private:
  static constexpr int QUADS = OUTPUT_COLUMNS / 8;

  DEVICE float4* place(int piece) const {
    const int index = (cut_.first_place + piece) * CONSUMERS + consumer_;
    return reinterpret_cast<float4*>(p_.partials + p_.partials_start) + index * (QUADS + 1) * WARPGROUP +
           threadIdx.x % WARPGROUP;
  }

  DEVICE static void add(ThreadRows& rows, const float4* from) {
    const float4 ends = from[QUADS * WARPGROUP];
    float ours[2], theirs[2];
    UNROLL for (int half = 0; half < 2; half++) {
      const float base = half ? ends.y : ends.x, top = fmaxf(rows.base[half], base);
      ours[half] = exp2_approx(rows.base[half] - top);
      theirs[half] = exp2_approx(base - top);
      rows.base[half] = top;
      rows.sum[half] = fmaf(theirs[half], half ? ends.w : ends.z, ours[half] * rows.sum[half]);
    }
    UNROLL for (int i = 0; i < QUADS; i++) {
      if (QUADS > 24 && i % 8 == 0) keep_order();  // too few registers to have all loads in flight
      const float4 quad = from[i * WARPGROUP];
      const float four[4] = {quad.x, quad.y, quad.z, quad.w};
      UNROLL for (int j = 0; j < 4; j++) {
        float& x = rows.output[4 * i + j];
        x = fmaf(theirs[half_of(j)], four[j], ours[half_of(j)] * x);
      }
    }
  }

  const Params& p_;
  const Cut& cut_;
  const int consumer_;
};
