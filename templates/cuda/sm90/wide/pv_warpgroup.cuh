// The PV warpgroup holds the output's columns that the QK warpgroup has no registers for. It waits most of the time, so
// it is also the producer: a third warpgroup would find no registers.
#pragma once
#include "sm90/wide/output.cuh"
#include "sm90/wide/producer.cuh"

DEVICE void run_pv_warpgroup(const Params& p, Shared& shared) {
  Producer producer(p, shared);
  const bool own_values = has_own_values(p);
  ROLLED for (u32 iter = 0, item = 0, step = 0;; iter++) {
    producer.fill_up_to(item + STAGES);
    producer.upcast_up_to(item + 2);
    shared.wait_for_probs(LATENT ? item : step);
    const int blocks = uniform(shared.work(iter).block_count());
    if (blocks == 0) return;
    const u32 last = item + (blocks << own_values);
    OutputColumns<QK_GROUP_COLUMNS, PV_GROUP_COLUMNS> output;
    output.clear();
    ROLLED do {
      shared.release(item);
      // Own values lie at odd distances from the last, and the first comes three items after the queries.
      item = own_values ? min(item + 3 - (last - item) % 2, last) : item + 1;
      step = LATENT ? item : step + 1;
      // The stage before that of own values holds keys, which are being scored.
      producer.fill_up_to(item + STAGES - own_values);
      producer.upcast_up_to(item + 2 - own_values);
      shared.wait_for_probs(step);
      output.rescale(shared.factors_of(step).rescale);
      output.issue_pv<WGMMA_COLUMNS>(shared.probs(step), shared.block(item));
      if constexpr (!LATENT) producer.fill_up_to<true>(item + STAGES);
      producer.prepare_next();
      output.wait();
    }
    while (item != last);
    if (!uniform(shared.work(iter).is_split())) named_barrier_sync(factors_barrier(step), 2 * WARPGROUP);
    output.store(p, shared.work(iter), shared.factors_of(step).final_scale, shared.block(item));
    shared.release(item++);
    step++;
  }
}
