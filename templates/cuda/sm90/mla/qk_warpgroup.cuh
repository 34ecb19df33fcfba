// The second warpgroup scores the keys, and turns the scores into weights. It keeps the queries' latent part in
// registers, which leaves shared memory the room for a third block, and halves what a product reads from there.
#pragma once
#include "common/mask.cuh"
#include "common/softmax.cuh"
#include "sm90/mla/output.cuh"

class Scorer {
 public:
  // `item` holds the job's queries.
  DEVICE Scorer(const Params& p, Shared& shared, const Job& job, u32 item)
      : p_(p),
        shared_(shared),
        job_(job),
        item_(item),
        units_(ScoreUnits::of(p, positive(p.scale))),
        softmax_(units_.to_log2) {}

  DEVICE void run(int steps) {
    take_queries();
    const Range seen_by_all = job_.piece.request.keys_seen_by_all(p_, job_.unit(p_).tokens());
    const Range plain = {uniform(seen_by_all.begin), uniform(seen_by_all.end)};
    const int first_key = uniform(job_.piece.keys.begin);
    output_.clear();
    weigh_block<false>(first_key, plain);
    ROLLED for (int step = 1; step < steps; step++) weigh_block<true>(first_key + step * STEP_KEYS, plain);
    issue_output(item_);
    output_.wait();
    const float2 factors = end_rows();
    if (!uniform(job_.is_cut())) arrive_at_numbered(factors_barrier(item_), 2 * WARPGROUP);
    output_.store(p_, job_, factors, shared_.block(item_));
    shared_.release(item_);
  }

 private:
  static constexpr int LATENT_STEPS = HEAD_DIM_V / 16;

  DEVICE void take_queries() {
    const Block& block = shared_.block(item_);
    UNROLL for (int step = 0; step < 4; step++) {
      store_chunk(matrices_of(shared_.rotary_queries, step), load_chunk(matrices_of(block.rotary, step)));
    }
    UNROLL for (int step = 0; step < LATENT_STEPS; step++) {
      load_matrices(queries_[step], matrices_of(block.latent, step));
    }
    fence_for_async_readers();
    gather_warpgroup();
    hand_over(item_);
    shared_.release(item_);
  }

  // The block before is added to the output during this one's softmax. `plain` keys need no mask.
  template <bool HAS_BLOCK_BEFORE> DEVICE void weigh_block(int first_key, Range plain) {
    shared_.pipe.wait_until_full(++item_);
    if constexpr (LOADER == Loader::gather) fence_for_async_readers();
    issue_scores();
    if constexpr (HAS_BLOCK_BEFORE) issue_output(item_ - 1);
    wgmma_wait<HAS_BLOCK_BEFORE>();
    pin<STEP_KEYS / 2>(scores_);
    UNROLL for (float& score : scores_) score = units_.capped(score);
    if (first_key < plain.begin || first_key + STEP_KEYS > plain.end) mask(first_key);

    u32 weights[STEP_KEYS / 4];
    const float2 shrink = softmax_.advance_in_place<STEP_KEYS>(weights, scores_);
    if (first_column() == 0) shared_.factors_of(item_).before = shrink;
    UNROLL for (int step = 0; step < STEP_KEYS / 16; step++) {
      const u32* const four = weights + 4 * step;
      store_matrices(matrices_of(shared_.block(item_).rotary, step), four[0], four[1], four[2], four[3]);
    }
    fence_for_async_readers();
    __syncwarp();
    if constexpr (HAS_BLOCK_BEFORE) {
      output_.wait();
      shared_.release(item_ - 1);
    }
    output_.shrink(shrink);
  }

  // The rotary part goes first: a warp that has its scores overwrites it, and waits for no other.
  DEVICE void issue_scores() {
    const Block& keys = shared_.block(item_);
    wgmma_begin();
    wgmma_shared<STEP_KEYS, false>(scores_, k_major(shared_.rotary_queries, 0), k_major(keys.rotary, 0));
    UNROLL for (int step = 1; step < ceil_div(HEAD_DIM, 16); step++) {
      wgmma_shared<STEP_KEYS, true>(scores_, k_major(shared_.rotary_queries, step), k_major(keys.rotary, step));
    }
    UNROLL for (int step = 0; step < LATENT_STEPS; step++) {
      wgmma_registers<STEP_KEYS, Depth::along_rows>(scores_, queries_[step], k_major(keys.latent, step));
    }
    wgmma_commit();
  }

  DEVICE void mask(int first_key) {
    Range visible[2];
    UNROLL for (int half = 0; half < 2; half++) {
      visible[half] = job_.piece.request.visible_keys(p_, job_.unit(p_).row(fragment_row(half)).token);
    }
    hide_invisible<STEP_KEYS>(scores_, visible, first_key);
  }

  // Also lets the other warpgroup add the block.
  DEVICE void issue_output(u32 item) {
    output_.issue<SCORER_COLUMNS>(shared_.block(item));
    hand_over(item);
  }

  // Gives what the output is to be multiplied by.
  DEVICE float2 end_rows() {
    const Unit unit = job_.unit(p_);
    float factors[2];
    UNROLL for (int half = 0; half < 2; half++) {
      const QueryRow row = unit.row(fragment_row(half));
      const float base = softmax_.base(half), sum = softmax_.sum(half);
      const RowEnd end = RowEnd::of(base, sum, sink_of(p_, row.head));
      factors[half] = end.factor;
      if (first_column() != 0 || fragment_row(half) >= unit.rows) continue;
      if (job_.is_cut()) job_.partial(p_, half).base_and_sum = {base, sum};
      else if (p_.lse) store_lse(p_, row.request, row.head, row.row, end.lse);
    }
    if (first_column() == 0) shared_.factors_of(item_).after = {factors[0], factors[1]};
    // Tells the merge kernel where the request's pieces are.
    const bool is_first = blockIdx.x == 0 && blockIdx.y == job_.piece.shares.begin && job_.piece.rows.begin == 0;
    if (p_.balances && is_first && threadIdx.x % WARPGROUP == 0) {
      shares_of_requests(p_)[job_.piece.request_index] = job_.piece.shares;
    }
    __syncwarp();
    return {factors[0], factors[1]};
  }

  DEVICE void hand_over(u32 item) const { shared_.weighed[item % STAGES].arrive_if(lane() == 0); }

  const Params& p_;
  Shared& shared_;
  const Job& job_;
  u32 item_;
  const ScoreUnits units_;
  RunningSoftmax<ELEMENT> softmax_;
  u32 queries_[LATENT_STEPS][4];
  float scores_[STEP_KEYS / 2];
  OutputColumns<0, SCORER_COLUMNS> output_;
};

DEVICE void score_jobs(const Params& p, Shared& shared) {
  for (u32 turn = 0, item = 0;; turn++) {
    shared.pipe.wait_until_full(item);
    const int steps = uniform(shared.job(turn).steps);
    if (steps == 0) return shared.weighed[item % STAGES].arrive_if(lane() == 0);
    Scorer(p, shared, shared.job(turn), item).run(steps);
    item += 1 + steps;
  }
}
