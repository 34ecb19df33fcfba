// The QK warpgroup computes S^T = K Q^T, with a key to a row, and the softmax.
#pragma once
#include "sm90/swapped/gemm_qk.cuh"
#include "sm90/swapped/softmax.cuh"

class QkWarpgroup {
 public:
  DEVICE QkWarpgroup(const Params& p, Shared& shared, const WorkTile& work)
      : p_(p),
        shared_(shared),
        work_(work),
        parts_(p, work),
        scale_(ScoreScale::of(p, parts_.scores)),
        softmax_(shared) {
    if (!INDICES && softmax_.owns_query()) {
      shared.visible[softmax_.own_query()] =
          work.request().visible_keys(p, work.tile(p).row(softmax_.own_query()).token);
    }
    __syncwarp();
  }

  DEVICE void run(Range items) {
    const Range seen_by_all = work_.request().keys_seen_by_all(p_, work_.tile(p_).tokens());
    const Range unmasked = {uniform(seen_by_all.begin), uniform(seen_by_all.end)};
    int first_key = uniform(work_.keys().begin);
    named_barrier_sync(QUERIES_BARRIER, CONSUMER_THREADS);
    ROLLED for (u32 item = items.begin; item != items.end; item++, first_key += BLOCK_KEYS) {
      shared_.pipe.wait_full(item);
      const u32 existing = INDICES ? shared_.existing(item)[threadIdx.x / WARP % WARPS_PER_GROUP] >> lane() / 4 : 0;
      // Held back until now, the product with the values runs beside the next softmax, and not beside this product.
      const auto publish_before = [&] {
        shared_.prob_pipe.full(item - 1).arrive_if(item != items.begin && lane() == 0);
      };
      multiply(shared_.block(item), publish_before);
      UNROLL for (int i = 0; i < FRAGMENT; i++) {
        const float bias = existing >> 8 * half_of(i) & 1 ? 0 : minus_infinity();
        scores_[i] = INDICES ? fmaf(scores_[i], scale_.to_log2, bias) : scale_.logit(scores_[i]);
      }
      if (!INDICES && (first_key < unmasked.begin || first_key + BLOCK_KEYS > unmasked.end)) mask(first_key);
      shared_.prob_pipe.wait_empty(item);
      softmax_.update(scores_, item % 2, wants_max_logits(p_));
      __syncwarp();
    }
    shared_.prob_pipe.full(items.end - 1).arrive_if(lane() == 0);
    finalize();
    named_barrier_arrive(RESULTS_BARRIER, CONSUMER_THREADS);
  }

 private:
  template <class AnyKeys, class Midway> DEVICE void multiply(const AnyKeys& keys, Midway midway) {
    if constexpr (Q_TYPE == Type::e4m3) gemm_qk_fp8(scores_, shared_, keys, parts_, midway);
    else gemm_qk_upcast(scores_, shared_, keys, midway);
  }

  DEVICE void mask(int first_key) {
    UNROLL for (int i = 0; i < FRAGMENT; i++) {
      const Range visible = shared_.visible[query_of(i)];
      const int key = first_key + fragment_row(half_of(i));
      scores_[i] = visible.begin <= key && key < visible.end ? scores_[i] : minus_infinity();
    }
  }

  DEVICE void finalize() {
    const float row_sum = softmax_.row_sum();
    if (const int query = softmax_.own_query(); softmax_.owns_query()) {
      const QTile tile = work_.tile(p_);
      shared_.results[query] = query < tile.rows ? result_of(query, tile.row(query), row_sum) : Result{nullptr, 0};
    }
    work_.finish(p_);
    __syncwarp();
  }

  // Also stores all but the output.
  DEVICE Result result_of(int query, const QueryRow& row, float row_sum) const {
    const float row_max = shared_.row_max[query];
    if (work_.is_split()) {
      PartialRow& partial = work_.partial(p_, query);
      partial.max_and_sum = {row_max, row_sum};
      return {reinterpret_cast<char*>(partial.output), 1};
    }
    const FinalScale scale = FinalScale::of(row_max, row_sum, sink_of(p_, row.head));
    if (p_.lse) store_lse(p_, row.request, row.head, row.row, scale.lse);
    store_max_logit(p_, row, shared_.largest_logits[query]);
    return {output_row(p_, row), scale.factor * value_descale(p_, row.request, row.kv_head)};
  }

  const Params& p_;
  Shared& shared_;
  const WorkTile& work_;
  const QueryScales parts_;
  const ScoreScale scale_;
  TransposedSoftmax softmax_;
  float scores_[FRAGMENT];
};

DEVICE void run_qk_warpgroup(const Params& p, Shared& shared) {
  ROLLED for (int iter = 0, item = 0;; iter++) {
    shared.work_pipe.wait_full(iter);
    const int blocks = uniform(shared.work(iter).blocks);
    if (blocks == 0) return;
    QkWarpgroup(p, shared, shared.work(iter)).run({item, item + blocks});
    item += blocks;
  }
}
