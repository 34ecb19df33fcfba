// The first warpgroup holds the output's columns that the scorer has no registers for. It waits most of the time, so it
// also fills the ring.
#pragma once
#include "sm90/mla/output.cuh"
#include "sm90/mla/producer.cuh"

DEVICE void supply_and_accumulate(const Params& p, Shared& shared) {
  Supplier supplier(p, shared);
  const auto wait_for = [&](u32 item) {
    supplier.fill_up_to(item + STAGES);
    shared.wait_until_weighed(item);
  };
  ROLLED for (u32 turn = 0, item = 0;; turn++) {
    wait_for(item);
    const u32 last = item + uniform(shared.job(turn).steps);
    if (last == item) return;
    OutputColumns<SCORER_COLUMNS, HEAD_DIM_V - SCORER_COLUMNS> output;
    output.clear();
    ROLLED do {
      shared.release(item++);
      wait_for(item);
      output.shrink(shared.factors_of(item).before);
      output.issue<PRODUCT_COLUMNS>(shared.block(item));
      output.wait();
    }
    while (item != last);
    if (!uniform(shared.job(turn).is_cut())) wait_at_numbered(factors_barrier(item), 2 * WARPGROUP);
    output.store(p, shared.job(turn), shared.factors_of(item).after, shared.block(item));
    shared.release(item++);
  }
}
