// All the warps of a CTA load each block of keys and values together, into two stages. So a block takes one barrier.
//
// While a block is multiplied, the next is on its way, and so are the numbers of the pages of the one after that.
#pragma once
#include "common/paged_kv.cuh"
#include "sm80/prefill/row_copy.cuh"
#include "sm80/prefill/shared.cuh"

DEVICE KvSource source_of(const Params& p, const Tile& tile) {
  const int page = p.page_table ? 0 : tile.cache_row;
  return {keys_in(p, p.k).row(page, 0, tile.kv_head), values_in(p, p.v).row(page, 0, tile.kv_head),
          entry_of(p, tile.cache_row, 0), tile.request.k_start, tile.keys.end};
}

class KvLoader {
 public:
  DEVICE KvLoader(const Params& p, Shared& shared) : p_(p), shared_(shared) {}

  // Each block is named by its first key. Rows before the first that the request sees get copies of that.
  DEVICE void start(int key, int next_key) {
    const KvSource source = shared_.source;
    const int mine = max(key_to_find(key), shared_.tile.request.first_seen_key(p_)), page = page_at(source, mine);
    page_ = page_at(source, key_to_find(next_key));
    load(source, shared_.stages[0], key, mine, page);
  }

  DEVICE const Stage& wait() {
    Stage& stage = shared_.stages[stage_];
    cp_async_wait_all();
    Keys().finish(stage.keys);
    Values().finish(stage.values);
    sync_warps();
    return stage;
  }

  // Once for each `wait`, as only then have all warps left the other stage.
  DEVICE void load_ahead(int next_key, int key_after_next) {
    const KvSource source = shared_.source;
    stage_ ^= 1;
    load(source, shared_.stages[stage_], next_key, key_to_find(next_key), page_);
    page_ = page_at(source, key_to_find(key_after_next));
  }

  // Leaves the stages free for other use.
  DEVICE static void finish() {
    cp_async_wait_all();
    sync_warps();
  }

 private:
  using Keys = RowCopy<THREADS, BLOCK_KEYS, HEAD_DIM, KV_TYPE, QK_TYPE>;
  using Values = RowCopy<THREADS, BLOCK_KEYS, HEAD_DIM_V, KV_TYPE, P_TYPE>;

  // Warps that skip a block meet the others here from other code, which __syncthreads does not allow.
  DEVICE static void sync_warps() {
    __syncwarp();
    named_barrier_sync(1, THREADS);
  }

  DEVICE static int key_to_find(int first_key) { return first_key + Keys().row_to_find(); }

  DEVICE int page_at(const KvSource& source, int key) const {
    const u32 entry = Divisor{u64(p_.by_page_size)}.quotient(source.first_slot + key);
    return load_if(p_.page_table && key < source.end_key, source.pages + entry, 0);
  }

  // Past the last block, this writes zeros. A branch would keep it from being interleaved with the products.
  DEVICE void load(const KvSource& source, Stage& to, int first_key, int key, int page) const {
    const int row = row_in_page(p_, source.first_slot + key);
    Keys().start(to.keys, keys_in(p_, source.keys).row(page, row, 0), source.end_key - first_key);
    Values().start(to.values, values_in(p_, source.values).row(page, row, 0), source.end_key - first_key);
    cp_async_commit();
  }

  const Params& p_;
  Shared& shared_;
  int page_;  // in the next block to load
  int stage_ = 0;
};
