// One warp's attention over the blocks of one tile.
#pragma once
#include "common/mask.cuh"
#include "common/softmax.cuh"
#include "sm80/prefill/blocks.cuh"
#include "sm80/prefill/loader.cuh"
#include "sm80/prefill/rows.cuh"

class WarpAttention {
 public:
  DEVICE WarpAttention(const Params& p, Shared& shared, const Tile& tile)
      : p_(p), tile_(tile), shared_(shared), loader_(p, shared), softmax_{new_softmax(), new_softmax()} {}

  DEVICE void run() {
    const WarpRows rows(tile_);
    rows.start_loading(p_, shared_.queries);
    Blocks blocks(p_, tile_);
    loader_.start(blocks.key, blocks.next_key);
    bounds_ = find_bounds(rows);
    const Queries queries(rows.finish_loading(shared_.queries));
    ROLLED for (; !bounds_.is_reached(Bounds::SEEN, blocks.key); blocks.advance()) skip(blocks);
    ROLLED for (; !bounds_.is_reached(Bounds::SEEN_END, blocks.key); blocks.advance()) attend(queries, blocks);
    ROLLED for (; !bounds_.is_reached(Bounds::END, blocks.key); blocks.advance()) skip(blocks);
    loader_.finish();
  }

  DEVICE void store() {
    const WarpRows rows(tile_);
    if (!uniform(rows.exist())) return;
    const bool is_split = uniform(tile_.is_split());
    UNROLL for (int f = 0; f < FRAGMENTS; f++) {
      UNROLL for (int half = 0; half < 2; half++) {
        const int index = rows.index(f, half);
        const float *output = output_[f] + 2 * half, row_max = softmax_[f].row_max(half),
                    sum = softmax_[f].row_sum(half);
        if (is_split) partial_tile(p_, tile_.split_id).store(index, output, row_max, sum);
        else rows.stage(p_, shared_.output, index, output, row_max, sum);
      }
    }
    if (!is_split) rows.store_staged(p_, shared_.output);
  }

 private:
  static constexpr bool HOOKED = SCALES_EARLY || MASK_MOD;

  DEVICE void attend(const Queries& queries, const Blocks& blocks) {
    const Stage& stage = loader_.wait();
    Scores scores;
    gemm_qk(scores, queries, stage.keys, [&] { loader_.load_ahead(blocks.next_key, blocks.key_after_next()); });
    modify_scores(scores, blocks.key, blocks.needs_mask_hook);

    Exponent exponents[FRAGMENTS];
    bool is_outgrown = false;
    UNROLL for (int f = 0; f < FRAGMENTS; f++) {
      exponents[f] = softmax_[f].exponent();
      is_outgrown |= softmax_[f].is_outgrown<BLOCK_KEYS>(scores[f]);
    }
    if (__builtin_expect(any_lane(is_outgrown), 0)) {
      UNROLL for (int f = 0; f < FRAGMENTS; f++) exponents[f] = softmax_[f].catch_up<BLOCK_KEYS>(scores[f], output_[f]);
    }

    gemm_pv(output_, stage.values, [&](Probs& probs, int step) {
      UNROLL for (int f = 0; f < FRAGMENTS; f++) softmax_[f].accumulate<16>(probs[f], scores[f] + 8 * step,
                                                                            exponents[f]);
    });
  }

  // A block that only other warps see still needs this one's loads.
  DEVICE void skip(const Blocks& blocks) {
    loader_.wait();
    loader_.load_ahead(blocks.next_key, blocks.key_after_next());
  }

  // The soft cap, ALiBi and the hooks, and last the mask, which drops whatever those made of padding.
  DEVICE void modify_scores(Scores& scores, int key, bool needs_mask_hook) const {
    const ScoreScale scale = score_scale();
    UNROLL for (auto& fragment : scores) UNROLL for (float& score : fragment) score = scale.capped(score);
    if (!HOOKED && __builtin_expect(bounds_.is_unmasked(key), 1)) return;
    const WarpRows mine(tile_);
    UNROLL for (int f = 0; f < FRAGMENTS; f++) {
      const QueryRow rows[2] = {mine.query(mine.index(f, 0)), mine.query(mine.index(f, 1))};
      if (is_biased()) bias(scores[f], rows, key);
      if constexpr (HOOKED) apply_hooks(scores[f], rows, key, needs_mask_hook);
      if (HOOKED && bounds_.is_unmasked(key)) continue;
      const Request& request = tile_.request;
      apply_mask<BLOCK_KEYS>(scores[f],
                             {request.visible_keys(p_, rows[0].token), request.visible_keys(p_, rows[1].token)}, key);
    }
  }

  // ALiBi and a negative scale are rare enough to share one path with the mask, which the usual block jumps over.
  DEVICE bool is_biased() const { return uniform(is_negated()) || p_.alibi_slopes; }
  DEVICE bool is_negated() const { return !SOFTCAP && shared_.scale < 0; }

  DEVICE void bias(float* scores, const QueryRow (&rows)[2], int key) const {
    UNROLL for (int half = 0; half < 2; half++) {
      const QueryRow& row = rows[half];
      const float slope = p_.alibi_slopes ? alibi_slope(p_, row.request, row.head) / score_scale().to_log2 : 0;
      apply_alibi<BLOCK_KEYS>(scores, half, is_negated() ? -1 : 1, slope, tile_.request.position(row.token) - key);
    }
  }

  DEVICE void apply_hooks(float* scores, const QueryRow (&rows)[2], int key, bool needs_mask_hook) const {
    const auto hooked = [&](const QueryRow& row) {
      return HookedRow{row.request, row.head, tile_.request.position(row.token)};
    };
    const HookedRow both[2] = {hooked(rows[0]), hooked(rows[1])};
    const float early_scale = SOFTCAP ? p_.softcap : positive(shared_.scale);
    if constexpr (SCALES_EARLY) apply_hook<Hook::score, BLOCK_KEYS>(p_, scores, early_scale, both, key);
    if (MASK_MOD && needs_mask_hook) apply_hook<Hook::mask, BLOCK_KEYS>(p_, scores, 1, both, key);
  }

  DEVICE Bounds find_bounds(const WarpRows& rows) const {
    const Range tokens = rows.tokens();
    const Range any = tile_.request.keys_seen_by_any(p_, tokens), all = tile_.request.keys_seen_by_all(p_, tokens);
    return {{any.begin, rows.exist() ? any.end : 0}, {all.begin, is_biased() && !HOOKED ? 0 : all.end}, tile_.keys.end};
  }

  DEVICE Softmax<P_TYPE> new_softmax() const { return Softmax<P_TYPE>(SCALES_EARLY ? 1 : score_scale().to_log2); }
  DEVICE ScoreScale score_scale() const {
    return ScoreScale::of(p_, SOFTCAP ? shared_.scale : positive(shared_.scale));
  }

  const Params& p_;
  const Tile& tile_;
  Shared& shared_;
  KvLoader loader_;
  Bounds bounds_;

  Softmax<P_TYPE> softmax_[2];  // one for each fragment
  Outputs output_ = {};
};
