// A warpgroup's part of the 64 output rows: COUNT columns, from FIRST on.
#pragma once
#include "common/scratch.cuh"
#include "sm90/mla/shared.cuh"

template <int FIRST, int COUNT> struct OutputColumns {
  float sums[COUNT / 2];

  DEVICE void clear() { UNROLL for (int i = 0; i < COUNT / 2; i++) sums[i] = 0; }

  DEVICE void shrink(float2 by) {
    if (!any_lane(by.x != 1 || by.y != 1)) return;
    UNROLL for (int i = 0; i < COUNT / 2; i++) sums[i] *= half_of(i) ? by.y : by.x;
  }

  // Adds a block that has been weighed, in products of WIDTH columns.
  template <int WIDTH> DEVICE void issue(const Block& block) {
    pin<COUNT / 2>(sums);
    wgmma_begin();
    UNROLL for (int step = 0; step < STEP_KEYS / 16; step++) {
      UNROLL for (int column = 0; column < COUNT; column += WIDTH) {
        const u64 values = mn_major(block.latent, step, (FIRST + column) / 64);
        wgmma_shared<WIDTH, true, Depth::across_rows>(sums + column / 2, k_major(block.rotary, step), values);
      }
    }
    wgmma_commit();
  }

  DEVICE void wait() {
    wgmma_wait<0>();
    pin<COUNT / 2>(sums);
  }

  // `last` is the job's last block, whose values in these columns nobody needs any more.
  DEVICE void store(const Params& p, const Job& job, float2 factors, const Block& last) const {
    if (job.is_cut()) store_partial(p, job);
    else store_whole(p, job.unit(p), factors, last);
  }

 private:
  DEVICE void store_partial(const Params& p, const Job& job) const {
    UNROLL for (int half = 0; half < 2; half++) {
      if (fragment_row(half) >= job.unit(p).rows) continue;
      float2* const to = reinterpret_cast<float2*>(job.partial(p, half).output) + (FIRST + first_column()) / 2;
      UNROLL for (int i = 2 * half; i < COUNT / 2; i += 4) to[fragment_column(i) / 2] = {sums[i], sums[i + 1]};
    }
  }

  // Through shared memory, so that a warp stores runs of 16 bytes.
  DEVICE void store_whole(const Params& p, const Unit& unit, float2 factors, const Block& last) const {
    constexpr int CHUNKS = COUNT / 8;
    const auto pair = [&](int i) {
      const float factor = half_of(i) ? factors.y : factors.x;
      return pack<OUTPUT>(sums[i] * factor, sums[i + 1] * factor);
    };
    gather_warpgroup();
    UNROLL for (int i = 0; i < COUNT / 2; i += 8) {
      store_matrices(matrices_of(last.latent, FIRST / 16 + i / 8), pair(i), pair(i + 2), pair(i + 4), pair(i + 6));
    }
    __syncwarp();
    const u64 address = u64(output_row(p, unit.row(matrix_row())));
    ROLLED for (u32 first = 0; first < 16 * CHUNKS; first += 4 * WARP) UNROLL for (int i = 0; i < 4; i++) {
      const u32 item = first + i * WARP + lane();
      const int row = matrix_row() / 16 * 16 + item / CHUNKS, chunk = FIRST / 8 + item % CHUNKS;
      const uint4 x = load_chunk(last.latent.chunk(row, chunk));
      uint4* const to = reinterpret_cast<uint4*>(from_lane(address, item / CHUNKS)) + chunk;
      if (row < unit.rows) *to = x;
    }
    fence_for_async_readers();
  }
};
