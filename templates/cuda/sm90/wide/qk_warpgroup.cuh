// The QK warpgroup computes the scores and the softmax, and the first columns of the output. It keeps the queries' NoPE
// part in registers, which leaves shared memory the room for a third block, and halves what a wgmma reads from there.
#pragma once
#include "common/index_lists.cuh"
#include "common/mask.cuh"
#include "common/softmax.cuh"
#include "sm90/query_scales.cuh"
#include "sm90/wide/output.cuh"
#include "sm90/wide/upcast.cuh"

class QkWarpgroup {
 public:
  // `item` holds the work tile's queries, and `step` is its start.
  DEVICE QkWarpgroup(const Params& p, Shared& shared, const WorkTile& work, u32 item, u32 step,
                     const QueryScales& scales)
      : p_(p),
        shared_(shared),
        work_(work),
        item_(item),
        step_(step),
        scale_(ScoreScale::of(p, positive(scales.scores))),
        softmax_(scale_.to_log2) {
    read_queries(scales);
  }

  DEVICE void run(int blocks) {
    const Range seen_by_all = work_.request().keys_seen_by_all(p_, work_.tile(p_).tokens());
    const Range unmasked = {uniform(seen_by_all.begin), uniform(seen_by_all.end)};
    const int first_key = uniform(work_.keys().begin);
    output_.clear();
    if constexpr (DEFERS_PV) {
      advance<false>(first_key, unmasked);
      ROLLED for (int block = 1; block < blocks; block++) advance<true>(first_key + block * BLOCK_KEYS, unmasked);
      issue_pv(current_step(), next_values(item_));
      output_.wait();
    } else {
      upcast_next();
      ROLLED for (int block = 0; block < blocks; block++) {
        if (block > 0) shared_.release(item_);
        advance<false>(first_key + block * BLOCK_KEYS, unmasked);
        issue_pv(current_step(), item_);
        if (block + 1 < blocks) upcast_next();
        output_.wait();
      }
    }
    const float2 factors = finalize();
    if (!uniform(work_.is_split())) named_barrier_arrive(factors_barrier(current_step()), 2 * WARPGROUP);
    output_.store(p_, work_, factors, shared_.block(item_));
    shared_.release(item_);
  }

 private:
  static constexpr int NOPE_STEPS = ceil_div(NOPE_DIM, 16);

  DEVICE u32 current_step() const { return LATENT ? item_ : step_; }

  DEVICE u32 next_item() {
    shared_.wait_ready(++item_);
    return item_;
  }

  // With the registers of the scores, which are free between a softmax and the next product.
  DEVICE void upcast_next() { upcast_share(shared_, item_ + 1, {0, QK_UPCAST_STEPS}); }

  // The item that holds the values of the block whose keys were in `keys`.
  DEVICE u32 next_values(u32 keys) { return has_own_values(p_) ? next_item() : keys; }

  // In shared memory, since there are no registers to do it in.
  template <int STEPS, class Tile> DEVICE static void shrink(const Tile& queries, float factor) {
    if ((LATENT && (!UPCASTS || INDICES)) || uniform(factor == 1)) return;
    const auto scaled = [&](u32 pair) { return scaled_pair<OPERAND>(pair, factor); };
    ROLLED for (u32 step = 0; step < STEPS; step++) {
      const uint4 x = load_chunk(matrix_address(queries, step));
      store_chunk(matrix_address(queries, step), {scaled(x.x), scaled(x.y), scaled(x.z), scaled(x.w)});
    }
    __syncwarp();
  }

  DEVICE void read_queries(const QueryScales& scales) {
    const Block& block = shared_.block(item_);
    shrink<4>(block.rope, scales.rope);
    shrink<NOPE_STEPS>(block.nope, scales.nope);
    UNROLL for (int step = 0; step < (ROPE_DIM ? 4 : 0); step++) {
      store_chunk(matrix_address(shared_.q_rope, step), load_chunk(matrix_address(block.rope, step)));
    }
    UNROLL for (int step = 0; step < NOPE_STEPS; step++) ldmatrix(q_nope_[step], matrix_address(block.nope, step));
    fence_proxy_async();
    sync_warpgroup();
    shared_.publish(current_step());
    shared_.release(item_);
  }

  // Issues S = Q K^T for this block and O += P V for the block before it. The softmax runs beside the second.
  template <bool HAS_BLOCK_BEFORE> DEVICE void advance(int first_key, Range unmasked) {
    const u32 keys = next_item();
    u32 values;
    step_++;
    issue_qk();
    if constexpr (HAS_BLOCK_BEFORE) issue_pv(current_step() - 1, values = next_values(keys - 1));
    wgmma_wait<HAS_BLOCK_BEFORE>();
    fence_operands<BLOCK_KEYS / 2>(scores_);
    if (has_own_values(p_)) shared_.release(keys);
    UNROLL for (float& score : scores_) score = scale_.capped(score);
    if constexpr (INDICES) mask_unused();
    else if (first_key < unmasked.begin || first_key + BLOCK_KEYS > unmasked.end) mask(first_key);

    u32 probs[BLOCK_KEYS / 4];
    const float2 rescale = softmax_.update_in_place<BLOCK_KEYS>(probs, scores_);
    if (first_column() == 0) shared_.factors_of(current_step()).rescale = rescale;
    UNROLL for (int i = 0; i < BLOCK_KEYS / 16; i++) {
      const u32* const four = probs + 4 * i;
      stmatrix(matrix_address(shared_.probs(current_step()), i), four[0], four[1], four[2], four[3]);
    }
    fence_proxy_async();
    __syncwarp();
    if constexpr (HAS_BLOCK_BEFORE) {
      output_.wait();
      shared_.release(values);
    }
    output_.rescale(rescale);
  }

  // The RoPE part goes first: a warp that has its scores overwrites it with P, and waits for no other.
  DEVICE void issue_qk() {
    const Block& keys = shared_.block(item_);
    if constexpr (ROPE_DIM == 0) {
      UNROLL for (float& score : scores_) score = 0;
      fence_operands<BLOCK_KEYS / 2>(scores_);
    }
    wgmma_fence();
    if constexpr (ROPE_DIM > 0) wgmma_ss<BLOCK_KEYS, false>(scores_, k_major(shared_.q_rope, 0), k_major(keys.rope, 0));
    UNROLL for (int step = 1; step < ceil_div(ROPE_DIM, 16); step++) {
      wgmma_ss<BLOCK_KEYS, true>(scores_, k_major(shared_.q_rope, step), k_major(keys.rope, step));
    }
    UNROLL for (int step = 0; step < NOPE_STEPS; step++) {
      wgmma_rs<BLOCK_KEYS, Major::k>(scores_, q_nope_[step], k_major(keys.nope, step));
    }
    wgmma_commit();
  }

  DEVICE void mask(int first_key) {
    Range visible[2];
    UNROLL for (int half = 0; half < 2; half++) {
      visible[half] = work_.request().visible_keys(p_, work_.tile(p_).row(fragment_row(half)).token);
    }
    apply_mask<BLOCK_KEYS>(scores_, visible, first_key);
  }

  DEVICE void mask_unused() {
    const u64 existing = *reinterpret_cast<const u64*>(shared_.existing(item_));
    if (any_lane(~existing != 0)) apply_key_bits(scores_, existing);
  }

  // Also lets the PV warpgroup add the block.
  DEVICE void issue_pv(u32 step, u32 values) {
    if constexpr (!DEFERS_PV) shared_.publish(step);
    output_.issue_pv<QK_GROUP_COLUMNS>(shared_.probs(step), shared_.block(values));
    if constexpr (DEFERS_PV) shared_.publish(step);
  }

  // Gives what the output is to be multiplied by.
  DEVICE float2 finalize() {
    const auto tile = work_.tile(p_);
    float factors[2];
    UNROLL for (int half = 0; half < 2; half++) {
      const QueryRow row = tile.row(fragment_row(half));
      const float row_max = softmax_.row_max(half), row_sum = softmax_.row_sum(half);
      const float largest_logit = INDICES ? softmax_.largest_logit(half) : 0;
      const FinalScale scale = FinalScale::of(row_max, row_sum, sink_of(p_, row.head));
      factors[half] = scale.factor * value_descale(p_, row.request, row.kv_head);
      if (first_column() != 0 || fragment_row(half) >= tile.rows) continue;
      if (work_.is_split()) work_.store_max_and_sum(p_, half, row_max, row_sum);
      else if (p_.lse) store_lse(p_, row.request, row.head, row.row, scale.lse);
      store_max_logit(p_, row, largest_logit);
    }
    if (first_column() == 0) shared_.factors_of(current_step()).final_scale = {factors[0], factors[1]};
    work_.finish(p_);
    __syncwarp();
    return {factors[0], factors[1]};
  }

  const Params& p_;
  Shared& shared_;
  const WorkTile& work_;
  u32 item_, step_;
  const ScoreScale scale_;
  OnlineSoftmax<OPERAND> softmax_;
  u32 q_nope_[NOPE_STEPS][4];
  float scores_[BLOCK_KEYS / 2];
  OutputColumns<0, QK_GROUP_COLUMNS> output_;
};

DEVICE void run_qk_warpgroup(const Params& p, Shared& shared) {
  for (u32 iter = 0, item = 0, step = 0;; iter++) {
    if constexpr (QK_UPCAST_STEPS > 0) upcast_share(shared, item, {0, 0});
    shared.wait_ready(item);
    const int blocks = uniform(shared.work(iter).block_count());
    if (blocks == 0) return shared.publish(step);
    QkWarpgroup(p, shared, shared.work(iter), item, step, {p, shared.work(iter)}).run(blocks);
    item += 1 + (blocks << has_own_values(p));
    step = LATENT ? item : step + 1 + blocks;
  }
}
