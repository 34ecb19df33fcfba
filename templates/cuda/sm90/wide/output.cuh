// A warpgroup's part of the 64 output rows: COUNT columns, from FIRST on.
#pragma once
#include "common/epilogue.cuh"
#include "sm90/wide/shared.cuh"

template <int FIRST, int COUNT> struct OutputColumns {
  float acc[COUNT / 2];

  DEVICE void clear() { UNROLL for (int i = 0; i < COUNT / 2; i++) acc[i] = 0; }

  DEVICE void rescale(float2 by) { scale_rows_if_needed(acc, by); }

  // O += P V for a block whose P is ready, in wgmmas of WIDTH columns.
  template <int WIDTH> DEVICE void issue_pv(const decltype(Block::rope)& probs, const Block& block) {
    fence_operands<COUNT / 2>(acc);
    wgmma_fence();
    UNROLL for (int step = 0; step < BLOCK_KEYS / 16; step++) {
      UNROLL for (int column = 0; column < COUNT; column += WIDTH) {
        const u64 values = mn_major(block.nope, step, (FIRST + column) / 64);
        wgmma_ss<WIDTH, true, Major::mn>(acc + column / 2, k_major(probs, step), values);
      }
    }
    wgmma_commit();
  }

  DEVICE void wait() {
    wgmma_wait<0>();
    fence_operands<COUNT / 2>(acc);
  }

  // `last` is the work tile's last block, whose values in these columns nobody needs any more.
  DEVICE void store(const Params& p, const WorkTile& work, float2 factors, const Block& last) const {
    if (work.is_split()) store_partial(p, work);
    else store_whole(p, work.tile(p), factors, last);
  }

 private:
  DEVICE void store_partial(const Params& p, const WorkTile& work) const {
    if (uniform(matrix_row() / 16 * 16 >= work.tile(p).rows)) return;
    UNROLL for (int half = 0; half < 2; half++) work.store_partial<FIRST, COUNT>(p, fragment_row(half), acc + 2 * half);
  }

  // Through shared memory, so that a warp stores runs of 16 bytes.
  template <class Rows>
  DEVICE void store_whole(const Params& p, const Rows& tile, float2 factors, const Block& last) const {
    constexpr int CHUNKS = COUNT / 8;
    const auto pair = [&](int i) {
      const float factor = half_of(i) ? factors.y : factors.x;
      return pack<O_TYPE>(acc[i] * factor, acc[i + 1] * factor);
    };
    sync_warpgroup();
    UNROLL for (int i = 0; i < COUNT / 2; i += 8) {
      stmatrix(matrix_address(last.nope, FIRST / 16 + i / 8), pair(i), pair(i + 2), pair(i + 4), pair(i + 6));
    }
    __syncwarp();
    const u64 address = u64(output_row(p, tile.row(matrix_row())));
    ROLLED for (u32 first = 0; first < 16 * CHUNKS; first += 4 * WARP) UNROLL for (int i = 0; i < 4; i++) {
      const u32 item = first + i * WARP + lane();
      const int row = matrix_row() / 16 * 16 + item / CHUNKS, chunk = FIRST / 8 + item % CHUNKS;
      const uint4 x = load_chunk(last.nope.chunk(row, chunk));
      uint4* const to = reinterpret_cast<uint4*>(shuffle(address, item / CHUNKS)) + chunk;
      if (row < tile.rows && (FIRST + COUNT <= HEAD_DIM_V || chunk < HEAD_DIM_V / 8)) *to = x;
    }
    fence_proxy_async();
  }
};
