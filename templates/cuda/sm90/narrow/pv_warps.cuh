// The PV warps hold the output, 64 columns to each.
#pragma once
#include "common/scratch.cuh"
#include "ptx/mma.cuh"
#include "sm90/narrow/shared.cuh"

class PvWarp {
 public:
  // `item` holds the split's queries.
  DEVICE PvWarp(const Params& p, Shared& shared, u32 item)
      : p_(p), shared_(shared), split_(shared.splits[item % STAGES]) {}

  // Gives the last item that it has used.
  DEVICE u32 run(u32 item) {
    shared_.wait_for_probs(item);
    ROLLED for (const u32 last = item + uniform(split_.blocks()); item != last;) {
      shared_.release(item);
      add_values(++item);
    }
    const Probs& last = shared_.probs[item % STAGES];
    const QTile tile(p_, split_, blockIdx.x);
    if (uniform(split_.is_partial())) {
      store(tile, last, [&](int row, const PartialSlice* slices) {
        PartialRow& partial = partial_row(p_, split_.ranges, blockIdx.y, blockIdx.x, row);
        UNROLL for (int n = 0; n < STEPS; n++) slices[n].store(partial, slice(n));
      });
    } else {
      store(tile, last, [&](int row, const PartialSlice* slices) {
        const RowEpilogue epilogue(p_, tile.row(row));
        UNROLL for (int n = 0; n < STEPS; n++) epilogue.store(p_, slice(n), slices[n]);
      });
    }
    shared_.release(item);
    return item;
  }

 private:
  static constexpr int COLUMNS = HEAD_DIM_V / PV_WARPS, STEPS = COLUMNS / 16, KEY_STEPS = BLOCK_KEYS / 16;
  static_assert(2 * COLUMNS == SWIZZLE_BYTES, "a warp has one subtile of the values");

  DEVICE static int warp() { return threadIdx.x / WARP % PV_WARPS; }
  DEVICE static int slice(int step) { return warp() * COLUMNS / 4 + 4 * step + first_slice_of_lane(); }

  DEVICE void add_values(u32 item) {
    const auto& block = shared_.blocks[item % STAGES].nope;
    u32 values[KEY_STEPS][STEPS][4];
    shared_.pipe.wait_full(item);
    UNROLL for (int k = 0; k < KEY_STEPS; k++) UNROLL for (int n = 0; n < STEPS; n++) {
      const u32 first = block.chunk_of_step(lane() % 16, n, lane() / 16) + warp() * block.SUBTILE_BYTES;
      ldmatrix_trans(values[k][n], first + k * 16 * SWIZZLE_BYTES);
    }
    const Probs& probs = shared_.probs[item % STAGES];
    shared_.wait_for_probs(item);
    u32 rows[KEY_STEPS][4];
    UNROLL for (int k = 0; k < KEY_STEPS; k++) {
      ldmatrix(rows[k], shared_address(&probs.rows[lane() % 16][4 * k + lane() / 16 * 2]));
    }
    scale_rows_if_needed(output_, {probs.rescale[row_of_lane(0)], probs.rescale[row_of_lane(1)]});
    UNROLL for (int k = 0; k < KEY_STEPS; k++) UNROLL for (int n = 0; n < 2 * STEPS; n++) {
      mma<Q_TYPE>(reinterpret_cast<float (&)[4]>(output_[4 * n]), rows[k], values[k][n / 2] + n % 2 * 2);
    }
  }

  // Calls `store_row(row, slices)` for each of this thread's rows.
  template <class StoreRow> DEVICE void store(const QTile& tile, const Probs& last, StoreRow store_row) const {
    UNROLL for (int half = 0; half < 2; half++) {
      const int row = row_of_lane(half);
      const auto [row_max, row_sum] = last.max_and_sum[row];
      PartialSlice slices[STEPS];
      UNROLL for (int n = 0; n < STEPS; n++) slices[n] = {slice_of(output_ + 8 * n + 2 * half), row_max, row_sum};
      if (row < tile.rows) store_row(row, slices);
      __syncwarp();
    }
  }

  const Params& p_;
  Shared& shared_;
  const Split split_;
  float output_[COLUMNS / 2] = {};
};

DEVICE void run_pv_warp(const Params& p, Shared& shared) {
  ROLLED for (u32 item = 0; shared.wait_for_split(item); item++) item = PvWarp(p, shared, item).run(item);
}
