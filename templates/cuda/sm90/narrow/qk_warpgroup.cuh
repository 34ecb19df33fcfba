// The QK warpgroup makes probabilities. Each warp multiplies a quarter of the channels, whose queries it keeps in
// registers. Each thread then adds up the quarters of four scores of one row.
#pragma once
#include "ptx/mma.cuh"
#include "sm90/narrow/shared.cuh"

class QkWarpgroup {
 public:
  // `item` holds the split's queries.
  DEVICE QkWarpgroup(const Params& p, Shared& shared, u32 item) : shared_(shared), scale_(ScoreScale::of(p, p.scale)) {
    const Split& split = shared.splits[item % STAGES];
    const QTile tile(p, split, blockIdx.x);
    blocks_ = uniform(split.blocks());
    key_ = split.keys.begin + THREAD_KEYS * lane_in_row();
    visible_ = split.request.visible_keys(p, tile.row(softmax_row()).token);
    read(q_, shared.blocks[item % STAGES], lane() % 16, lane() / 16);
    shared.publish(item);
    sync_warpgroup();  // the last split's scores lie where the first of this one will
  }

  // Gives the last item that it has used.
  DEVICE u32 run(u32 item) {
    ROLLED for (const u32 last = item + blocks_; item != last; key_ += BLOCK_KEYS) {
      shared_.pipe.wait_full(++item);
      write_scores(item);
      sync_warpgroup();
      write_probs(item, item == last);
      shared_.publish(item);
    }
    return item;
  }

 private:
  static constexpr int STEPS = decltype(Block::nope)::SUBTILES + 1;  // of a warp, which has one in each subtile
  static constexpr int THREAD_KEYS = 4, ROW_LANES = BLOCK_KEYS / THREAD_KEYS;
  static_assert(SWIZZLE_BYTES == WARPS_PER_GROUP * STEP_BYTES && TILE_ROWS * ROW_LANES == WARPGROUP);

  DEVICE static int warp() { return threadIdx.x / WARP % WARPS_PER_GROUP; }
  DEVICE static int lane_in_row() { return threadIdx.x % ROW_LANES; }
  DEVICE static int softmax_row() { return threadIdx.x % WARPGROUP / ROW_LANES; }

  // The RoPE part follows the NoPE part as one more subtile.
  DEVICE static void read(u32 (&to)[STEPS][4], const Block& block, int row, int half) {
    const u32 first = block.nope.chunk(row, 2 * warp() + half);
    UNROLL for (int i = 0; i < STEPS; i++) ldmatrix(to[i], first + i * block.nope.SUBTILE_BYTES);
  }

  DEVICE void write_scores(u32 item) const {
    UNROLL for (int first_key = 0; first_key < BLOCK_KEYS; first_key += 16) {
      u32 k[STEPS][4];
      read(k, shared_.blocks[item % STAGES], first_key + lane() / 16 * 8 + lane() % 8, lane() / 8 % 2);
      UNROLL for (int n = 0; n < 2; n++) {
        float scores[4] = {};
        UNROLL for (int i = 0; i < STEPS; i++) mma<Q_TYPE>(scores, q_[i], k[i] + 2 * n);
        UNROLL for (int half = 0; half < 2; half++) {
          float* const row = shared_.scores[item % 2][warp()][row_of_lane(half)];
          *reinterpret_cast<float2*>(row + first_key + 8 * n + first_column()) = {scores[2 * half],
                                                                                  scores[2 * half + 1]};
        }
      }
    }
  }

  DEVICE void write_probs(u32 item, bool is_last) {
    float4 scores = {};
    UNROLL for (const auto& part : shared_.scores[item % 2]) {
      add_scaled(scores, 1, reinterpret_cast<const float4*>(part[softmax_row()])[lane_in_row()]);
    }
    float x[THREAD_KEYS] = {scores.x, scores.y, scores.z, scores.w}, new_max = row_max_;
    UNROLL for (int i = 0; i < THREAD_KEYS; i++) {
      x[i] = key_ + i >= visible_.begin && key_ + i < visible_.end ? scale_.logit(x[i]) : minus_infinity();
      new_max = fmaxf(new_max, x[i]);
    }
    new_max = lanes_max<1, ROW_LANES>(new_max);
    UNROLL for (float& each : x) each = exp2_approx(each - new_max);
    const float rescale = exp2_approx(row_max_ - new_max);
    row_max_ = new_max, row_sum_ = fmaf(row_sum_, rescale, x[0] + x[1] + (x[2] + x[3]));

    Probs& probs = shared_.probs[item % STAGES];
    probs.rows[softmax_row()][lane_in_row()] = {pack<Q_TYPE>(x[0], x[1]), pack<Q_TYPE>(x[2], x[3])};
    probs.rescale[softmax_row()] = rescale;
    if (is_last) probs.max_and_sum[softmax_row()] = {new_max, lanes_sum<1, ROW_LANES>(row_sum_)};
  }

  Shared& shared_;
  const ScoreScale scale_;
  int blocks_;
  int key_;  // this thread's first in the next block
  Range visible_;
  u32 q_[STEPS][4];
  float row_max_ = INITIAL_MAX, row_sum_ = 0;  // the sum is of this thread's keys
};

DEVICE void run_qk_warpgroup(const Params& p, Shared& shared) {
  ROLLED for (u32 item = 0; shared.wait_for_split(item); item++) item = QkWarpgroup(p, shared, item).run(item);
}
