// The PV warpgroup holds the output's columns that the QK warpgroup has no registers for. It waits most of the time, so
// it is also the producer.
#pragma once
#include "sm90/mla/output.cuh"
#include "sm90/mla/producer.cuh"

DEVICE void run_pv_warpgroup(const Params& p, Shared& shared) {
  Producer producer(p, shared);
  const auto wait_for = [&](u32 item) {
    producer.fill_up_to(item + STAGES);
    producer.upcast_up_to(item + 2);  // an item's P is published only once the next is being scored
    shared.wait_for_probs(item);
  };
  ROLLED for (u32 iter = 0, item = 0;; iter++) {
    wait_for(item);
    const u32 last = item + uniform(shared.work(iter).blocks);
    if (last == item) return;
    OutputColumns<QK_GROUP_COLUMNS, HEAD_DIM_V - QK_GROUP_COLUMNS> output;
    output.clear();
    ROLLED do {
      shared.release(item++);
      wait_for(item);
      output.rescale(shared.factors_of(item).rescale);
      output.issue_pv<WGMMA_COLUMNS>(shared.block(item));
      producer.upcast_up_to(item + STAGES);  // while the tensor cores work
      output.wait();
    }
    while (item != last);
    if (!uniform(shared.work(iter).is_split())) named_barrier_sync(factors_barrier(item), 2 * WARPGROUP);
    output.store(p, shared.work(iter), shared.factors_of(item).final_scale, shared.block(item));
    shared.release(item++);
  }
}
