// A consumer is a warpgroup that sums dK and dV for 64 keys in its registers, and finds half of each step's dQ.
#pragma once
#include "ptx/tma.cuh"
#include "sm90/backward/gemm.cuh"
#include "sm90/backward/outbox.cuh"
#include "sm90/backward/scores.cuh"
#include "sm90/backward/sinks.cuh"

template <Role ROLE> class Consumer {
 public:
  DEVICE Consumer(const Params& p, Shared& shared, int consumer)
      : p_(p), shared_(shared), consumer_(consumer), group_(key_group_of(consumer)), outbox_(shared, consumer) {}

  DEVICE void run() {
    if (consumer_ == 1) pingpong_release();
    ROLLED for (u32 iter = 0;; iter++) {
      const Tile& tile = shared_.wait_for_tile(iter);
      if (uniform(tile.index) < 0) return;
      if constexpr (HAS_DV) UNROLL for (float& x : dv_) x = 0;
      if constexpr (HAS_DK) UNROLL for (float& x : dk_) x = 0;
      const Range blocks = uniform(tile.blocks);
      if (blocks.end) take_steps(tile, blocks);
      arrive_as_warp(shared_.tile_pipe.empty(iter));
      send_dv_and_dk();
    }
  }

 private:
  static constexpr bool HAS_DV = ROLE != Role::keys, HAS_DK = ROLE != Role::values;

  DEVICE void take_steps(const Tile& tile, Range blocks) {
    const Range seen = uniform(blocks_that_see(p_, tile.request, tile.keys(group_)));
    plain_ = uniform(plain_blocks(p_, tile, group_));
    last_step_ = step_ + blocks.size() * p_.tile_heads - 1;
    if constexpr (SPLITS_ROLES) UNROLL for (float& x : dq_) x = 0;  // or ptxas keeps the last tile's alive
    shared_.value_pipe.wait_full(loaded_);
    held_values_.load(shared_.values[group_]);
    shared_.key_pipe.wait_full(loaded_);
    for_each_step(p_, blocks, uniform(tile.part), [&](int block, int head) {
      if constexpr (ROLE == Role::values) step_of_values(tile, block, head);
      else if constexpr (ROLE == Role::keys) step_of_keys(tile, head);
      else if (!contains(seen, block)) hidden_step();
      else if constexpr (DP_AFTER_S) step_with_dp_after_s(tile, block, head);
      else step(tile, block, head);
      step_++;
    });
    send_late_dq();
    loaded_++;
  }

  DEVICE void step(const Tile& tile, int block, int head) {
    shared_.query_pipe.wait_full(step_);
    start_from_delta(dp_, statistics());
    shared_.dout_pipe.wait_full(step_);
    pingpong_acquire();
    gemm_s(scores_, shared_.keys[group_], queries());
    gemm_dp(dp_, held_values_, shared_.values[group_], douts(), [&] { pingpong_release(); });

    const RowLse lse(statistics());
    wait_for<1>(scores_);
    find_p(tile, block, head, lse);
    wait_for<0>(dp_);
    sum_for_sinks(tile, head);
    find_ds(ds_, scores_, dp_);
    store_ds();
    round_p(probs_, scores_);
    release_after_last_step(shared_.value_pipe);

    pingpong_acquire();
    gemm_sum<DV_COLUMNS>(dv_, probs_, douts());
    gemm_sum<DK_COLUMNS>(dk_, ds_, queries());
    issue_dq();
    wgmma_wait<1>();
    end_dv();
    end_dk();
    finish_dq();
  }

  // Where dK and dV leave no registers for S and dP together. dS then comes of the rounded P.
  DEVICE void step_with_dp_after_s(const Tile& tile, int block, int head) {
    shared_.query_pipe.wait_full(step_);
    pingpong_acquire();
    gemm_s(scores_, shared_.keys[group_], queries());
    pingpong_release();
    const RowLse lse(statistics());
    wait_for<0>(scores_);
    find_p(tile, block, head, lse);
    round_p(probs_, scores_);
    fence_operands<SCORES / 2>(probs_);

    start_from_delta(dp_, statistics());
    scheduling_barrier();  // or ptxas rounds P only once we hold the tensor cores
    shared_.dout_pipe.wait_full(step_);
    pingpong_acquire();
    gemm_dp(dp_, held_values_, shared_.values[group_], douts(), [] {});
    gemm_sum<DV_COLUMNS>(dv_, probs_, douts());
    pingpong_release();
    wait_for<0>(dp_);
    end_dv();
    release_after_last_step(shared_.value_pipe);
    widen_p(scores_, probs_);
    sum_for_sinks(tile, head);
    find_ds(ds_, scores_, dp_);
    store_ds();

    pingpong_acquire();
    gemm_sum<DK_COLUMNS>(dk_, ds_, queries());
    issue_dq();
    wgmma_wait<1>();
    end_dk();
    finish_dq();
  }

  // No query of the block sees this consumer's keys, but it still owes its half of dQ.
  DEVICE void hidden_step() {
    shared_.query_pipe.wait_full(step_);  // or we might release a stage twice in one phase
    shared_.dout_pipe.wait_full(step_);
    UNROLL for (int turn = 0; turn < 1 + DP_AFTER_S; turn++) {
      pingpong_acquire();
      pingpong_release();
    }
    UNROLL for (u32& x : ds_) x = 0;
    store_ds();
    release_after_last_step(shared_.value_pipe);
    release(shared_.query_pipe);
    release(shared_.dout_pipe);

    pingpong_acquire();
    issue_dq();
    finish_dq();
  }

  DEVICE void step_of_values(const Tile& tile, int block, int head) {
    shared_.query_pipe.wait_full(step_);
    gemm_s(scores_, shared_.keys[0], queries());
    if constexpr (SOFTCAP) send_late_dq();  // the cap needs its registers
    const RowLse lse(statistics());
    wait_for<0>(scores_);
    release_after_last_step(shared_.value_pipe);
    find_p(tile, block, head, lse);
    store_fragment<SCORES>(shared_.passed_p, scores_);
    arrive_as_warp(shared_.p_stored);
    round_p(probs_, scores_);

    shared_.dout_pipe.wait_full(step_);
    gemm_sum<DV_COLUMNS>(dv_, probs_, douts());
    if constexpr (!SOFTCAP) send_late_dq();
    wgmma_wait<0>();
    end_dv();
    release(shared_.query_pipe);
    issue_dq();
    finish_dq();
  }

  DEVICE void step_of_keys(const Tile& tile, int head) {
    shared_.query_pipe.wait_full(step_);
    start_from_delta(dp_, statistics());
    shared_.dout_pipe.wait_full(step_);
    gemm_dp(dp_, held_values_, shared_.values[0], douts(), [] {});
    wait_for<0>(dp_);
    release(shared_.dout_pipe);
    release_after_last_step(shared_.value_pipe);
    shared_.p_stored.wait(step_ % 2);
    load_fragment<SCORES>(scores_, shared_.passed_p);
    sum_for_sinks(tile, head);
    find_ds(ds_, scores_, dp_);
    store_ds();

    gemm_sum<DK_COLUMNS>(dk_, ds_, queries());
    send_late_dq();
    issue_dq();
    wgmma_wait<1>();
    end_dk();
    finish_dq();
  }

  DEVICE void find_p(const Tile& tile, int block, int head, const RowLse& lse) {
    scores_to_p(p_, scores_, probs_, lse, {tile, group_, block, head}, contains(plain_, block));
  }

  DEVICE void sum_for_sinks(const Tile& tile, int head) {
    if (!SOFTCAP && p_.sink_groups)
      add_to_sink_sums(p_, tile, group_, head, weigh_by_sinks(scores_, dp_, statistics()));
  }

  // dQ needs dS with a query to a row, and for both groups of keys.
  DEVICE void store_ds() {
    const DsBuffer& buffer = shared_.ds[step_ % DS_STAGES][group_];
    UNROLL for (int i = 0; i < SCORES / 2; i += 4) {
      stmatrix(matrix_address(buffer, i / 4), ds_[i], ds_[i + 1], ds_[i + 2], ds_[i + 3]);
    }
    arrive_as_warp(shared_.ds_stored);
  }

  DEVICE void issue_dq() {
    shared_.ds_stored.wait(step_ % 2);
    fence_proxy_async();  // in `store_ds` it would delay the next products
    gemm_dq(dq_, shared_.ds[step_ % DS_STAGES], shared_.keys, consumer_, [&] { pingpong_release(); });
  }

  // Waits for this consumer's first chunk, and goes on to its second if it has one.
  DEVICE void finish_dq() {
    wait_for<0>(dq_);
    if (DQ_CHUNKS > CONSUMERS && consumer_ + CONSUMERS < DQ_CHUNKS) {
      outbox_.send_chunks<Chunk::SIDE>(dq_);
      gemm_dq(dq_, shared_.ds[step_ % DS_STAGES], shared_.keys, consumer_ + CONSUMERS, [] {});
      wait_for<0>(dq_);
    }
    release_after_last_step(shared_.key_pipe);
    if constexpr (SPLITS_ROLES) has_late_dq_ = true;
    else outbox_.send_chunks<Chunk::SIDE>(dq_);
  }

  // With wide heads L2's additions are the bound. A chunk that leaves halfway through the next step keeps them going.
  DEVICE void send_late_dq() {
    if (SPLITS_ROLES && has_late_dq_) outbox_.send_chunks<Chunk::SIDE>(dq_);
    has_late_dq_ = false;
  }

  // wgmma reads P and dS until here.
  DEVICE void end_dv() {
    fence_operands<DV_COLUMNS / 2>(dv_);
    fence_operands<SCORES / 2>(probs_);
    release(shared_.dout_pipe);
  }
  DEVICE void end_dk() {
    fence_operands<DK_COLUMNS / 2>(dk_);
    fence_operands<SCORES / 2>(ds_);
    release(shared_.query_pipe);
  }

  DEVICE void send_dv_and_dk() {
    if (has_whole_groups(p_)) {
      if constexpr (HAS_DV) outbox_.send_rounded<DV_COLUMNS>(dv_, 1);
      if constexpr (HAS_DK) outbox_.send_rounded<DK_COLUMNS>(dk_, p_.scale);
    } else {
      if constexpr (HAS_DV) outbox_.send_chunks<DV_COLUMNS>(dv_);
      if constexpr (HAS_DK) outbox_.send_chunks<DK_COLUMNS>(dk_);
    }
  }

  // One thread arrives for the warpgroup, whose product has ended for all its warps once it has for one.
  template <int STAGES> DEVICE void release(Pipeline<STAGES>& pipe) const {
    pipe.empty(step_).arrive_if(threadIdx.x % WARPGROUP == 0);
  }
  DEVICE void release_after_last_step(Pipeline<1>& pipe) const {
    pipe.empty(loaded_).arrive_if(step_ == last_step_ && threadIdx.x % WARPGROUP == 0);
  }

  // One consumer issues its products at a time, so that the other's arithmetic runs beside them. Consumers with
  // different roles alternate by themselves.
  DEVICE void pingpong_acquire() const {
    if constexpr (!SPLITS_ROLES) named_barrier_sync(1 + consumer_, CONSUMERS * WARPGROUP);
  }
  DEVICE void pingpong_release() const {
    if constexpr (!SPLITS_ROLES) named_barrier_arrive(2 - consumer_, CONSUMERS * WARPGROUP);
  }

  DEVICE const QueryBuffer& queries() const { return shared_.queries[step_ % Q_STAGES]; }
  DEVICE const DoutBuffer& douts() const { return shared_.douts[step_ % DOUT_STAGES]; }
  DEVICE const RowStatistics& statistics() const { return shared_.statistics[step_ % Q_STAGES]; }

  const Params& p_;
  Shared& shared_;
  const int consumer_, group_;
  Outbox outbox_;

  u32 loaded_ = 0;            // counts the tiles that have steps, since only their keys are loaded
  u32 step_ = 0, last_step_;  // counted through all of the CTA's tiles
  Range plain_;               // the blocks that need neither mask nor bias
  bool has_late_dq_ = false;

  HeldValues held_values_;
  float dk_[DK_COLUMNS / 2], dv_[DV_COLUMNS / 2], dq_[Chunk::PER_THREAD];
  float scores_[SCORES], dp_[SCORES];
  u32 probs_[SCORES / 2], ds_[SCORES / 2];
};
