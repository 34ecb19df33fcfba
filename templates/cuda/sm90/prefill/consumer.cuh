// A consumer is a warpgroup that attends with 64 rows of each tile.
#pragma once
#include "common/mask.cuh"
#include "common/softmax.cuh"
#include "ptx/tma.cuh"
#include "sm90/descriptors.cuh"
#include "sm90/prefill/block_iterator.cuh"
#include "sm90/prefill/partial_tile.cuh"

// The consumers take turns at issuing products, so that one's softmax runs while another has the tensor cores.
// fp8's products are shorter than the softmax, so there a turn would only be waited for.
struct TensorCoreTurn {
  static constexpr bool TAKEN = ELEMENT != Type::e4m3;
  int consumer;

  DEVICE void take() const {
    if constexpr (TAKEN) wait_at_numbered(1 + consumer, 2 * WARPGROUP);
  }
  DEVICE void pass() const {
    if constexpr (TAKEN) arrive_at_numbered(consumer == CONSUMERS - 1 ? 1 : 2 + consumer, 2 * WARPGROUP);
  }
  DEVICE void gather_warps() const { wait_at_numbered(1 + CONSUMERS + consumer, WARPGROUP); }
};

// One consumer's work on one tile. Keys go from first to last: models put their largest logits on the first keys, so
// the base that the first block sets is rarely outgrown.
class TileAttention {
 public:
  // `item` counts the blocks that have gone through the pipelines before this tile.
  DEVICE TileAttention(const Params& p, Shared& shared, const Tile& tile, QueryBuffer& queries, int consumer, u32 item)
      : p_(p),
        shared_(shared),
        tile_(tile),
        queries_(queries),
        turn_{consumer},
        item_(item),
        walk_(p, tile, uniform(tile.keys.begin)),
        scale_(p.scale * product_descale(p, tile.request_index, tile.kv_head)),
        units_(ScoreUnits::of(p, SOFTCAP ? scale_ : positive(scale_))),
        softmax_(TRUE_SCORES ? 1 : units_.to_log2) {}

  // Leaves the output where the queries were, and returns the count of blocks for the next tile.
  DEVICE u32 run() {
    const u32 end_item = item_ + uniform(tile_.blocks);
    if (!uniform(tile_.has_work_for(turn_.consumer))) {
      while (item_ != end_item) skip_block();
      return end_item;
    }
    const Range keys = find_visible_keys();
    if constexpr (MASK == Mask::local) {
      while (walk_.key() + BLOCK_KEYS <= keys.begin && item_ + 1 != end_item) skip_block();
    }
    start();
    // Should a block mask's table change meanwhile, the count that the loaders go by must still hold.
    ROLLED while (keys.end - walk_.key() > NARROW_KEYS % BLOCK_KEYS && !(BLOCK_MASK && item_ == end_item)) {
      advance<BLOCK_KEYS>();
    }
    if (NARROW_KEYS < BLOCK_KEYS && walk_.key() < keys.end) {
      advance<NARROW_KEYS>();
      finish<NARROW_KEYS>();
    } else {
      finish<BLOCK_KEYS>();
    }
    while (item_ != end_item) skip_block();
    if (CAN_CUT && __builtin_expect(uniform(tile_.is_piece()), 0)) leave_partial_rows();
    else stage_output();
    return end_item;
  }

 private:
  DEVICE void start() {
    wait_for_block<Keys>(shared_.key_pipe, item_);
    turn_.take();
    issue_scores<BLOCK_KEYS>();
    turn_.pass();
    UNROLL for (float& x : output_) x = 0;
    wait_for_scores<BLOCK_KEYS, 0>();
    adjust_scores<BLOCK_KEYS>();
    softmax_.start<BLOCK_KEYS>(weights_, scores_);
    next_block();
  }

  // Scores one block while the block before it is multiplied into the output.
  template <int KEYS> DEVICE void advance() {
    wait_for_block<Keys>(shared_.key_pipe, item_);
    turn_.take();
    issue_scores<KEYS>();
    issue_output<BLOCK_KEYS>();
    turn_.pass();

    wait_for_scores<KEYS, 1>();
    adjust_scores<KEYS>();
    softmax_.advance<KEYS, smaller(EARLY_WEIGHTS, KEYS / 2)>(weights_, scores_, output_, [&] {
      if constexpr (SOFTCAP) keep_order();  // or ptxas hoists the wait above the cap
      wait_for_output();
    });
    next_block();
  }

  template <int KEYS> DEVICE void finish() {
    issue_output<KEYS>();
    UNROLL for (int half = 0; half < 2; half++) {
      ends_[half] = RowEnd::of(softmax_.base(half), softmax_.sum(half), sink_of(p_, head(half)));
      ends_[half].factor *= value_descale(p_, tile_.request_index, tile_.kv_head);
    }
    wait_for_output();
  }

  // A block that only other consumers see. Waiting for it keeps us from freeing a stage twice in one phase.
  DEVICE void skip_block() {
    shared_.key_pipe.wait_until_full(item_);
    turn_.take();
    turn_.pass();
    if constexpr (!TensorCoreTurn::TAKEN) turn_.gather_warps();  // a warp that was still waiting could miss the phase
    release(shared_.key_pipe, item_);
    shared_.value_pipe.wait_until_full(item_);
    turn_.gather_warps();
    release(shared_.value_pipe, item_);
    next_block();
  }

  template <int KEYS> DEVICE void issue_scores() {
    const auto& keys = shared_.keys.stages[item_ % STAGES];
    wgmma_begin();
    wgmma_shared<KEYS, false>(scores_, k_major(queries_, 0), k_major(keys, 0));
    UNROLL for (int step = 1; step < ceil_div(KEY_BYTES, STEP_BYTES); step++) {
      wgmma_shared<KEYS, true>(scores_, k_major(queries_, step), k_major(keys, step));
    }
    wgmma_commit();
  }

  template <int KEYS, int STILL_RUNNING> DEVICE void wait_for_scores() {
    wgmma_wait<STILL_RUNNING>();
    pin<KEYS / 2>(scores_);
    release(shared_.key_pipe, item_);
  }

  template <class Kind> DEVICE static void wait_for_block(Pipeline<STAGES>& pipe, u32 item) {
    pipe.wait_until_full(item);
    if constexpr (Kind::READER_FENCES) fence_for_async_readers();
  }

  template <int KEYS> DEVICE void issue_output() {
    const auto& values = shared_.values.stages[(item_ - 1) % STAGES];
    wait_for_block<Values>(shared_.value_pipe, item_ - 1);
    pin<OUTPUT_COLUMNS / 2>(output_);
    pin<KEYS / 4>(weights_);
    wgmma_begin();
    UNROLL for (int step = 0; step < KEYS / 16; step++) {
      add_product<FIRST_COLUMNS, OUTPUT_COLUMNS - FIRST_COLUMNS>(weights_ + 4 * step, values, step);
    }
    wgmma_commit();
  }

  template <int FIRST, int REST, class Block>
  DEVICE void add_product(const u32* weights, const Block& values, int step) {
    wgmma_registers<FIRST>(output_, weights, mn_major(values, step));
    if constexpr (REST > 0) wgmma_registers<REST>(output_ + FIRST / 2, weights, mn_major(values, step, FIRST / 64));
  }

  // wgmma reads the weights until here.
  DEVICE void wait_for_output() {
    wgmma_wait<0>();
    pin<OUTPUT_COLUMNS / 2>(output_);
    pin<BLOCK_KEYS / 4>(weights_);
    release(shared_.value_pipe, item_ - 1);
  }

  template <int KEYS> DEVICE void adjust_scores() {
    UNROLL for (int i = 0; i < KEYS / 2; i++) scores_[i] = units_.capped(scores_[i]);
    if constexpr (HOOKED) {
      if (biased()) bias_scores<KEYS>();
      const float to_true = SOFTCAP ? p_.softcap : positive(scale_);
      if constexpr (TRUE_SCORES) apply_hook<Hook::score, KEYS>(p_, scores_, to_true, rows_, walk_.key());
      if (MASK_MOD && walk_.needs_mask_hook()) apply_hook<Hook::mask, KEYS>(p_, scores_, 1, rows_, walk_.key());
    }
    if ((MASK != Mask::local || walk_.key() >= plain_keys_.begin) && walk_.key() + KEYS <= plain_keys_.end) return;
    if (!HOOKED && biased()) bias_scores<KEYS>();
    hide_invisible<KEYS>(scores_, visible_, walk_.key());
  }

  // Rare enough to share one path, which the usual block jumps over.
  template <int KEYS> DEVICE void bias_scores() {
    UNROLL for (int half = 0; half < 2; half++) {
      const float slope = p_.alibi_slopes ? alibi_slope(p_, tile_.request_index, head(half)) / units_.to_log2 : 0;
      subtract_distances<KEYS>(scores_, half, negated() ? -1 : 1, slope,
                               tile_.request.position(token(half)) - walk_.key());
    }
  }

  DEVICE bool negated() const { return !SOFTCAP && scale_ < 0; }
  DEVICE bool biased() const { return negated() || p_.alibi_slopes; }

  DEVICE void stage_output() {
    const int row = threadIdx.x / WARP % 4 * 16 + lane() % 16;
    UNROLL for (int i = 0; i < OUTPUT_COLUMNS / 2; i += 8) {
      const auto pair = [&](int at) {
        const float factor = ends_[half_of(at)].factor;
        return pack<OUTPUT>(output_[at] * factor, output_[at + 1] * factor);
      };
      store_matrices(queries_.chunk(row, i / 4 + lane() / 16), pair(i), pair(i + 2), pair(i + 4), pair(i + 6));
    }
    fence_for_async_readers();
    if (!p_.lse) return;
    UNROLL for (int half = 0; half < 2; half++) {
      if (first_column() == 0 && token(half) < tile_.request.q_length) {
        store_lse(p_, tile_.request_index, head(half), tile_.request.q_start + token(half), ends_[half].lse);
      }
    }
  }

  DEVICE void leave_partial_rows() const {
    UNROLL for (int half = 0; half < 2; half++) {
      const int row = turn_.consumer * WGMMA_ROWS + fragment_row(half);
      place_of(p_, tile_.place).store(row, output_ + 2 * half, softmax_.base(half), softmax_.sum(half));
    }
  }

  // Returns the keys that any of this consumer's rows sees, up to the end of the tile's.
  DEVICE Range find_visible_keys() {
    const Request request = tile_.request;
    const Range tokens{tile_.first_token_of(turn_.consumer), tile_.first_token_of(turn_.consumer + 1)};
    const Range any = request.keys_seen_by_any(p_, tokens), all = request.keys_seen_by_all(p_, tokens);
    UNROLL for (int half = 0; half < 2; half++) visible_[half] = request.visible_keys(p_, token(half));
    plain_keys_ = {uniform(all.begin), uniform(biased() ? 0 : all.end)};
    if constexpr (HOOKED) {
      UNROLL for (int half = 0; half < 2; half++) {
        rows_[half] = {tile_.request_index, head(half), request.position(token(half))};
      }
    }
    return {uniform(any.begin), uniform(CAN_CUT ? min(any.end, tile_.keys.end) : any.end)};
  }

  DEVICE int token(int half) const { return tile_.first_token_of(turn_.consumer) + fragment_row(half) / PACKED_HEADS; }
  DEVICE int head(int half) const { return tile_.head + fragment_row(half) % PACKED_HEADS; }

  // One thread speaks for the warpgroup, whose product has ended for all its warps once it has for one.
  DEVICE static void release(Pipeline<STAGES>& pipe, u32 item) {
    pipe.free(item).arrive_if(threadIdx.x % WARPGROUP == 0);
  }

  DEVICE void next_block() {
    item_++;
    walk_.next();
  }

  const Params& p_;
  Shared& shared_;
  const Tile& tile_;
  QueryBuffer& queries_;
  const TensorCoreTurn turn_;

  static constexpr bool HOOKED = TRUE_SCORES || MASK_MOD;

  u32 item_;  // the current block's number in the pipelines
  BlockWalk<Params> walk_;
  HookedRow rows_[2];
  Range visible_[2];  // to this thread's two rows
  Range plain_keys_;  // these need neither mask nor bias in any row

  const float scale_;
  const ScoreUnits units_;
  Weighing<WEIGHT> softmax_;
  float scores_[BLOCK_KEYS / 2], output_[OUTPUT_COLUMNS / 2];
  u32 weights_[BLOCK_KEYS / 4];
  RowEnd ends_[2];
};

DEVICE void consume_tiles(const Params& p, Shared& shared, int consumer) {
  if (consumer == CONSUMERS - 1) TensorCoreTurn{consumer}.pass();
  Pipeline<QUERY_STAGES>& pipe = shared.query_pipes[consumer];
  for (u32 turn = 0, item = 0;; turn++) {
    pipe.wait_until_full(turn);
    const Tile& tile = shared.tiles.peek(turn);
    if (!uniform(tile.blocks)) return;
    QueryBuffer& queries = shared.queries[consumer][pipe.stage(turn)];
    item = TileAttention(p, shared, tile, queries, consumer, item).run();
    __syncwarp();
    pipe.free(turn).arrive_if(lane() == 0);
  }
}
