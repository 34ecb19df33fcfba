// A consumer is a warpgroup that attends with 64 rows of each tile.
#pragma once
#include "common/mask.cuh"
#include "common/softmax.cuh"
#include "common/tiles/block_iterator.cuh"
#include "common/tiles/partial_tile.cuh"
#include "ptx/tma.cuh"
#include "sm90/descriptors.cuh"
#include "sm90/prefill/shared.cuh"

// The ping-pong barrier lets one consumer issue its products at a time, so that the others' softmax runs while it has
// the tensor cores. fp8's products are shorter than the softmax, so there the barrier would only be waited for.
struct PingPong {
  static constexpr bool ENABLED = Q_TYPE != Type::e4m3;
  int consumer;

  DEVICE void acquire() const {
    if constexpr (ENABLED) named_barrier_sync(1 + consumer, 2 * WARPGROUP);
  }
  DEVICE void release() const {
    if constexpr (ENABLED) named_barrier_arrive(consumer == CONSUMERS - 1 ? 1 : 2 + consumer, 2 * WARPGROUP);
  }
  DEVICE void sync_warpgroup() const { named_barrier_sync(1 + CONSUMERS + consumer, WARPGROUP); }
};

// One consumer's work on one tile. Keys go from first to last: models put their largest logits on the first keys, so
// the row max that the first block sets is rarely outgrown.
class TileAttention {
 public:
  // `item` counts the blocks that have gone through the pipelines before this tile.
  DEVICE TileAttention(const Params& p, Shared& shared, const Tile& tile, QueryBuffer& queries, int consumer, u32 item,
                       int& wary_blocks)
      : p_(p),
        shared_(shared),
        tile_(tile),
        queries_(queries),
        pingpong_{consumer},
        item_(item),
        wary_blocks_(wary_blocks),
        block_(p, tile, uniform(tile.keys.begin)),
        scale_(p.scale * qk_descale(p, tile.request_index, tile.kv_head)),
        score_scale_(ScoreScale::of(p, SOFTCAP ? scale_ : positive(scale_))),
        softmax_(SCALES_EARLY ? 1 : score_scale_.to_log2) {}

  // Leaves the output where the queries were, and returns the count of blocks for the next tile.
  DEVICE u32 run() {
    const u32 end_item = item_ + uniform(tile_.blocks);
    if (!uniform(tile_.has_work_for(pingpong_.consumer))) {
      while (item_ != end_item) skip_block();
      return end_item;
    }
    const Range keys = find_visible_keys();
    if constexpr (MASK == Mask::local) {
      while (block_.key() + BLOCK_KEYS <= keys.begin && item_ + 1 != end_item) skip_block();
    }
    start();
    // Should a block mask's table change meanwhile, the count that the producers go by must still hold.
    const auto has_wide_block = [&] {
      return keys.end - block_.key() > NARROW_KEYS % BLOCK_KEYS && !(BLOCK_MASK && item_ == end_item);
    };
    // A softmax of the first block's own lengthens the compile by a fifth. It pays where the softmax is the bound.
    if constexpr (Q_TYPE == Type::e4m3) {
      compute_probabilities<BLOCK_KEYS>(true);
      ROLLED while (has_wide_block()) multiply<BLOCK_KEYS>(), compute_probabilities<BLOCK_KEYS>(false);
    } else {
      ROLLED for (bool is_first = true;; is_first = false) {
        compute_probabilities<BLOCK_KEYS>(is_first);
        if (!has_wide_block()) break;
        multiply<BLOCK_KEYS>();
      }
    }
    if (NARROW_KEYS < BLOCK_KEYS && block_.key() < keys.end) {
      multiply<NARROW_KEYS>();
      compute_probabilities<NARROW_KEYS>(false);
      finish<NARROW_KEYS>();
    } else {
      finish<BLOCK_KEYS>();
    }
    while (item_ != end_item) skip_block();
    if (CAN_SPLIT && __builtin_expect(uniform(tile_.is_split()), 0)) store_partial_rows();
    else stage_output();
    return end_item;
  }

 private:
  DEVICE void start() {
    wait_for_block<Keys>(shared_.key_pipe, item_);
    pingpong_.acquire();
    issue_qk<BLOCK_KEYS>();
    pingpong_.release();
    UNROLL for (float& x : output_) x = 0;
    wait_qk<BLOCK_KEYS, 0>();
  }

  // Issues S = Q K^T for this block and O += P V for the block before it, and waits for the first.
  template <int KEYS> DEVICE void multiply() {
    wait_for_block<Keys>(shared_.key_pipe, item_);
    pingpong_.acquire();
    issue_qk<KEYS>();
    issue_pv<BLOCK_KEYS>();
    pingpong_.release();  // the next consumer has the tensor cores during our softmax
    wait_qk<KEYS, 1>();
  }

  // Beside the P V of the block before, if there is one.
  template <int KEYS> DEVICE void compute_probabilities(bool is_first) {
    modify_scores<KEYS>(is_first);
    softmax_.update<KEYS, smaller(OVERLAPPED_EXPS, KEYS / 2)>(probs_, scores_, output_, wary_blocks_, [&] {
      if constexpr (SOFTCAP) scheduling_barrier();  // or ptxas hoists the wait above the cap
      wait_pv(!is_first);
    });
    next_block();
  }

  template <int KEYS> DEVICE void finish() {
    issue_pv<KEYS>();
    UNROLL for (int half = 0; half < 2; half++) {
      final_scales_[half] = FinalScale::of(softmax_.row_max(half), softmax_.row_sum(half), sink_of(p_, head(half)));
      final_scales_[half].factor *= value_descale(p_, tile_.request_index, tile_.kv_head);
    }
    wait_pv();
  }

  // A block that only other consumers see. Waiting for it keeps us from releasing a stage twice in one phase.
  DEVICE void skip_block() {
    shared_.key_pipe.wait_full(item_);
    pingpong_.acquire();
    pingpong_.release();
    if constexpr (!PingPong::ENABLED) pingpong_.sync_warpgroup();  // a warp that was still waiting could miss the phase
    release(shared_.key_pipe, item_);
    shared_.value_pipe.wait_full(item_);
    pingpong_.sync_warpgroup();
    release(shared_.value_pipe, item_);
    next_block();
  }

  template <int KEYS> DEVICE void issue_qk() {
    const auto& keys = shared_.keys.stages[item_ % STAGES];
    wgmma_fence();
    wgmma_ss<KEYS, false>(scores_, k_major(queries_, 0), k_major(keys, 0));
    UNROLL for (int step = 1; step < ceil_div(KEY_BYTES, STEP_BYTES); step++) {
      wgmma_ss<KEYS, true>(scores_, k_major(queries_, step), k_major(keys, step));
    }
    wgmma_commit();
  }

  template <int KEYS, int PENDING> DEVICE void wait_qk() {
    wgmma_wait<PENDING>();
    fence_operands<KEYS / 2>(scores_);
    release(shared_.key_pipe, item_);
  }

  template <class Kind> DEVICE static void wait_for_block(Pipeline<STAGES>& pipe, u32 item) {
    pipe.wait_full(item);
    if constexpr (Kind::READER_FENCES) fence_proxy_async();
  }

  template <int KEYS> DEVICE void issue_pv() {
    const auto& values = shared_.values.stages[(item_ - 1) % STAGES];
    wait_for_block<Values>(shared_.value_pipe, item_ - 1);
    fence_operands<OUTPUT_COLUMNS / 2>(output_);
    fence_operands<KEYS / 4>(probs_);
    wgmma_fence();
    UNROLL for (int step = 0; step < KEYS / 16; step++) {
      gemm_pv<FIRST_COLUMNS, OUTPUT_COLUMNS - FIRST_COLUMNS>(probs_ + 4 * step, values, step);
    }
    wgmma_commit();
  }

  template <int FIRST, int REST, class Block> DEVICE void gemm_pv(const u32* probs, const Block& values, int step) {
    wgmma_rs<FIRST>(output_, probs, mn_major(values, step));
    if constexpr (REST > 0) wgmma_rs<REST>(output_ + FIRST / 2, probs, mn_major(values, step, FIRST / 64));
  }

  // wgmma reads P until here.
  DEVICE void wait_pv(bool was_issued = true) {
    wgmma_wait<0>();
    fence_operands<OUTPUT_COLUMNS / 2>(output_);
    fence_operands<BLOCK_KEYS / 4>(probs_);
    release(shared_.value_pipe, item_ - 1, was_issued);
  }

  // The soft cap, ALiBi and the hooks, and last the mask, which drops whatever those made of padding.
  template <int KEYS> DEVICE void modify_scores(bool is_first) {
    UNROLL for (int i = 0; i < KEYS / 2; i++) scores_[i] = score_scale_.capped(scores_[i]);
    if constexpr (HOOKED) {
      if (biased()) bias_scores<KEYS>();
      const float early_scale = SOFTCAP ? p_.softcap : positive(scale_);
      if constexpr (SCALES_EARLY) apply_hook<Hook::score, KEYS>(p_, scores_, early_scale, rows_, block_.key());
      if (MASK_MOD && block_.needs_mask_hook()) apply_hook<Hook::mask, KEYS>(p_, scores_, 1, rows_, block_.key());
    }
    // The usual block jumps over all the rest at once: each further branch would cost it about 1%.
    const bool is_masked =
        (MASK == Mask::local && block_.key() < unmasked_.begin) || block_.key() + KEYS > unmasked_.end;
    const bool may_start_rows = is_first || (MASK == Mask::local && block_.key() <= unmasked_.begin);
    const bool is_wary = wary_blocks_ > 0;
    if (!(is_masked | may_start_rows | is_wary)) return;
    if (is_masked) {
      if (!HOOKED && biased()) bias_scores<KEYS>();
      apply_mask<KEYS>(scores_, visible_, block_.key());
    }
    if (may_start_rows) softmax_.start_rows<KEYS>(scores_);
    if (is_wary) softmax_.look_first<KEYS>(scores_, wary_blocks_);
  }

  // ALiBi and a negative scale are rare enough to share one path, which the usual block jumps over.
  template <int KEYS> DEVICE void bias_scores() {
    UNROLL for (int half = 0; half < 2; half++) {
      const float slope = p_.alibi_slopes ? alibi_slope(p_, tile_.request_index, head(half)) / score_scale_.to_log2 : 0;
      apply_alibi<KEYS>(scores_, half, negated() ? -1 : 1, slope, tile_.request.position(token(half)) - block_.key());
    }
  }

  DEVICE bool negated() const { return !SOFTCAP && scale_ < 0; }
  DEVICE bool biased() const { return negated() || p_.alibi_slopes; }

  DEVICE void stage_output() {
    const int row = threadIdx.x / WARP % 4 * 16 + lane() % 16;
    UNROLL for (int i = 0; i < OUTPUT_COLUMNS / 2; i += 8) {
      const auto pair = [&](int at) {
        const float factor = final_scales_[half_of(at)].factor;
        return is_spare(fragment_row(half_of(at))) ? 0 : pack<O_TYPE>(output_[at] * factor, output_[at + 1] * factor);
      };
      stmatrix(queries_.chunk(row, i / 4 + lane() / 16), pair(i), pair(i + 2), pair(i + 4), pair(i + 6));
    }
    fence_proxy_async();
    if (!p_.lse) return;
    UNROLL for (int half = 0; half < 2; half++) {
      if (first_column() == 0 && token(half) < tile_.end_token() && !is_spare(fragment_row(half))) {
        store_lse(p_, tile_.request_index, head(half), tile_.request.q_start + token(half), final_scales_[half].lse);
      }
    }
  }

  DEVICE void store_partial_rows() const {
    UNROLL for (int half = 0; half < 2; half++) {
      const int row = pingpong_.consumer * WGMMA_ROWS + fragment_row(half);
      const float row_max = softmax_.row_max(half), row_sum = softmax_.row_sum(half);
      if (token(half) < tile_.request.q_length) {
        partial_tile(p_, tile_.split_id).store(row, output_ + 2 * half, row_max, row_sum);
      }
    }
  }

  // Returns the keys that any of this consumer's rows sees, up to the end of the tile's.
  DEVICE Range find_visible_keys() {
    const Request request = tile_.request;
    const Range tokens{tile_.first_token_of(pingpong_.consumer), tile_.first_token_of(pingpong_.consumer + 1)};
    const Range any = request.keys_seen_by_any(p_, tokens), all = request.keys_seen_by_all(p_, tokens);
    UNROLL for (int half = 0; half < 2; half++) visible_[half] = request.visible_keys(p_, token(half));
    unmasked_ = {uniform(all.begin), uniform(biased() ? 0 : all.end)};
    if constexpr (HOOKED) {
      UNROLL for (int half = 0; half < 2; half++) {
        rows_[half] = {tile_.request_index, head(half), request.position(token(half))};
      }
    }
    return {uniform(any.begin), uniform(CAN_SPLIT || ANCHORS_BLOCKS ? min(any.end, tile_.keys.end) : any.end)};
  }

  DEVICE int token(int half) const {
    return tile_.first_token_of(pingpong_.consumer) + fragment_row(half) / PACKED_HEADS;
  }
  DEVICE int head(int half) const { return tile_.head + fragment_row(half) % PACKED_HEADS; }

  // One thread arrives for the warpgroup, whose product has ended for all its warps once it has for one.
  DEVICE static void release(Pipeline<STAGES>& pipe, u32 item, bool holds_it = true) {
    pipe.empty(item).arrive_if(holds_it & (threadIdx.x % WARPGROUP == 0));
  }

  DEVICE void next_block() {
    item_++;
    block_.next();
  }

  const Params& p_;
  Shared& shared_;
  const Tile& tile_;
  QueryBuffer& queries_;
  const PingPong pingpong_;

  static constexpr bool HOOKED = SCALES_EARLY || MASK_MOD;

  u32 item_;  // the current block's number in the pipelines
  int& wary_blocks_;
  BlockIterator<Params> block_;
  HookedRow rows_[2];
  Range visible_[2];  // to this thread's two rows
  Range unmasked_;    // keys that need neither mask nor bias in any row

  const float scale_;
  const ScoreScale score_scale_;
  Softmax<P_TYPE> softmax_;
  float scores_[BLOCK_KEYS / 2], output_[OUTPUT_COLUMNS / 2];
  u32 probs_[BLOCK_KEYS / 4];
  FinalScale final_scales_[2];
};

// TMA neither loads nor stores spare rows. They hold zeros, or what was left there could sway the warp's speculation.
DEVICE void clear_spare_rows(QueryBuffer (&buffers)[QUERY_STAGES]) {
  if (threadIdx.x % WARPGROUP >= WARPGROUP - 8 * SPARE_ROWS) {
    UNROLL for (QueryBuffer& buffer : buffers) UNROLL for (int i = 0; i < QueryBuffer::SUBTILES; i++) {
      store_chunk(buffer.subtile(i + 1) - (WARPGROUP - threadIdx.x % WARPGROUP) * 16, {});
    }
  }
  fence_proxy_async();
}

DEVICE void consume_tiles(const Params& p, Shared& shared, int consumer) {
  if constexpr (SPARE_ROWS > 0) clear_spare_rows(shared.queries[consumer]), PingPong{consumer}.sync_warpgroup();
  if (consumer == CONSUMERS - 1) PingPong{consumer}.release();
  Pipeline<QUERY_STAGES>& pipe = shared.query_pipes[consumer];
  int wary_blocks = 0;
  for (u32 iter = 0, item = 0;; iter++) {
    pipe.wait_full(iter);
    const Tile& tile = shared.tiles.peek(iter);
    if (!uniform(tile.blocks)) return;
    QueryBuffer& queries = shared.queries[consumer][pipe.stage(iter)];
    item = TileAttention(p, shared, tile, queries, consumer, item, wary_blocks).run();
    __syncwarp();
    pipe.empty(iter).arrive_if(lane() == 0);
  }
}
