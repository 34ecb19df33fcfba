// The consumer warpgroup attends with a Q tile. Memory bounds it, so its steps overlap only another CTA's.
#pragma once
#include "common/mask.cuh"
#include "common/softmax.cuh"
#include "sm90/descriptors.cuh"
#include "sm90/drafts/shared.cuh"

class TileAttention {
 public:
  DEVICE TileAttention(const Params& p, Shared& shared, const WorkTile& work)
      : p_(p),
        shared_(shared),
        work_(work),
        tile_(work.tile(p)),
        scale_(ScoreScale::of(p, positive(p.scale))),
        softmax_(scale_.to_log2) {}

  DEVICE void run(Range items) {
    load_queries();
    const Range seen_by_all = work_.request().keys_seen_by_all(p_, tile_.tokens());
    const Range unmasked = {uniform(seen_by_all.begin), uniform(seen_by_all.end)};
    int first_key = uniform(work_.keys().begin);
    ROLLED for (u32 item = items.begin; item != items.end; item++, first_key += BLOCK_KEYS) {
      float scores[BLOCK_KEYS / 2];
      u32 probs[BLOCK_KEYS / 4];
      gemm_qk(scores, item);
      UNROLL for (float& score : scores) score = scale_.capped(score);
      if (first_key < unmasked.begin || first_key + BLOCK_KEYS > unmasked.end) mask(scores, first_key);
      const float2 rescale = softmax_.update_in_place<BLOCK_KEYS>(probs, scores);
      scale_rows_if_needed(output_, rescale);
      gemm_pv(probs, item);
    }
    UNROLL for (int half = 0; half < 2; half++) store(half);
    work_.finish(p_);
  }

 private:
  DEVICE void load_queries() {
    const int first_row = matrix_row() / 16 * 16;
    const char* const query = tile_.row(matrix_row()).in(p_.q, p_.q_batch_stride, p_.q_row_stride, p_.q_head_stride);
    gather_rows<16, false>(shared_.queries, first_row, &query, 0, tile_.rows - first_row);
    cp_async_wait_all();
    fence_proxy_async();
    sync_warpgroup();
  }

  template <class Kind> DEVICE static void wait_for_block(Pipeline<STAGES>& pipe, u32 item) {
    pipe.wait_full(item);
    if constexpr (Kind::READER_FENCES) fence_proxy_async();
  }

  // One thread arrives for the warpgroup, whose product has ended for all its warps once it has for one.
  DEVICE static void end_product(Pipeline<STAGES>& pipe, u32 item) {
    wgmma_commit();
    wgmma_wait<0>();
    pipe.empty(item).arrive_if(threadIdx.x % WARPGROUP == 0);
  }

  DEVICE void gemm_qk(float* scores, u32 item) {
    const auto& keys = shared_.keys.stages[item % STAGES];
    wait_for_block<Keys>(shared_.key_pipe, item);
    wgmma_fence();
    wgmma_ss<BLOCK_KEYS, false>(scores, k_major(shared_.queries, 0), k_major(keys, 0));
    UNROLL for (int step = 1; step < ceil_div(HEAD_DIM, 16); step++) {
      wgmma_ss<BLOCK_KEYS, true>(scores, k_major(shared_.queries, step), k_major(keys, step));
    }
    end_product(shared_.key_pipe, item);
    fence_operands<BLOCK_KEYS / 2>(scores);
  }

  DEVICE void gemm_pv(u32* probs, u32 item) {
    wait_for_block<Values>(shared_.value_pipe, item);
    fence_operands<OUTPUT_COLUMNS / 2>(output_);
    fence_operands<BLOCK_KEYS / 4>(probs);
    wgmma_fence();
    UNROLL for (int step = 0; step < BLOCK_KEYS / 16; step++) {
      wgmma_rs<OUTPUT_COLUMNS>(output_, probs + 4 * step, mn_major(shared_.values.stages[item % STAGES], step));
    }
    end_product(shared_.value_pipe, item);
    fence_operands<OUTPUT_COLUMNS / 2>(output_);
    fence_operands<BLOCK_KEYS / 4>(probs);
  }

  DEVICE void mask(float* scores, int first_key) const {
    Range visible[2];
    UNROLL for (int half = 0; half < 2; half++) {
      visible[half] = work_.request().visible_keys(p_, tile_.row(fragment_row(half)).token);
    }
    apply_mask<BLOCK_KEYS>(scores, visible, first_key);
  }

  DEVICE void store(int half) const {
    const float row_max = softmax_.row_max(half), row_sum = softmax_.row_sum(half);
    const float* const fragment = output_ + 2 * half;
    if (uniform(work_.is_split())) work_.store_partial<0, OUTPUT_COLUMNS>(p_, fragment_row(half), fragment);
    if (fragment_row(half) < tile_.rows) {
      if (work_.is_split()) {
        if (first_column() == 0) work_.partial(p_, fragment_row(half)).max_and_sum = {row_max, row_sum};
      } else {
        const QueryRow row = tile_.row(fragment_row(half));
        const auto [factor, lse] = FinalScale::of(row_max, row_sum, sink_of(p_, row.head));
        u32* const to = reinterpret_cast<u32*>(output_row(p_, row)) + first_column() / 2;
        UNROLL for (int i = 0; i < HEAD_DIM_V / 2; i += 4) to[i] =
            pack<O_TYPE>(fragment[i] * factor, fragment[i + 1] * factor);
        if (p_.lse && first_column() == 0) store_lse(p_, row.request, row.head, row.row, lse);
      }
    }
    __syncwarp();
  }

  const Params& p_;
  Shared& shared_;
  const WorkTile& work_;
  const QTile tile_;
  const ScoreScale scale_;
  OnlineSoftmax<Q_TYPE> softmax_;
  float output_[OUTPUT_COLUMNS / 2] = {};
};

DEVICE void run_consumer(const Params& p, Shared& shared) {
  ROLLED for (int iter = 0, item = 0;; iter++) {
    shared.work_pipe.wait_full(iter);
    const int blocks = uniform(shared.work(iter).blocks);
    if (blocks == 0) return;
    TileAttention(p, shared, shared.work(iter)).run({item, item + blocks});
    item += blocks;
    __syncwarp();
    shared.work_pipe.empty(iter).arrive_if(lane() == 0);
  }
}
