// One warp's cp.async loads of keys and values, STAGES blocks ahead of its arithmetic.
#pragma once
#include "common/paged_kv.cuh"
#include "common/stream_k.cuh"
#include "sm80/decode/shared.cuh"

static_assert(2 * BLOCK_KEYS == WARP, "half of the lanes find a block's keys, and half its values");

class KvLoader {
 public:
  // This warp takes the blocks that start at `first_key`, `first_key + stride` and so on.
  DEVICE KvLoader(const Params& p, WarpMemory& memory, const Split& split, int kv_head, int first_key, int stride)
      : p_(p),
        memory_(memory),
        pool_(lane() < BLOCK_KEYS ? keys_in(p, p.k) : values_in(p, p.v)),
        cache_row_(cache_row(p, split.request_index)),
        slot_(uniform(split.request.k_start) + first_key),
        end_slot_(uniform(split.request.k_start) + split.keys.end),
        stride_(stride) {
    pool_.base = pool_.row(0, 0, kv_head);
    int pages[STAGES];
    UNROLL for (int i = 0; i < STAGES; i++) pages[i] = look_up(slot_ + i * stride);
    next_page_ = look_up(slot_ + STAGES * stride);
    UNROLL for (int i = 0; i < STAGES; i++) fetch(i, pages[i]);
  }

  DEVICE const auto& wait_for_keys() const {
    cp_async_wait<2 * STAGES - 1>();
    __syncwarp();
    return memory_.stages[stage_].keys;
  }

  DEVICE const auto& wait_for_values() const {
    cp_async_wait<2 * STAGES - 2>();
    __syncwarp();
    const char* const values = reinterpret_cast<const char*>(&memory_.stages[stage_].values);
    return *reinterpret_cast<const Values*>(values - reads_once() * sizeof(Values));
  }

  // Refills the stage that has just been used.
  DEVICE void advance() {
    __syncwarp();
    const int page = next_page_;
    if (slot_ + stride_ < end_slot_) next_page_ = look_up(slot_ + stride_);
    fetch(stage_, page);
    stage_ = stage_ + 1 == STAGES ? 0 : stage_ + 1;
  }

 private:
  using Values = SmemTile<BLOCK_KEYS, VALUE_BYTES>;

  // Only models with wide heads have one tensor for keys and values.
  DEVICE int reads_once() const { return WIDE_HEADS ? uniform(values_are_keys(p_, p_.k, p_.v)) : 0; }

  DEVICE int look_up(int first_slot) const {
    const int slot = first_slot + lane() % BLOCK_KEYS;
    return page_of(p_, cache_row_, slot, slot < end_slot_);
  }

  // Always two groups of copies, empty ones too, since the waits count groups.
  DEVICE void fetch(int stage, int page) {
    if (const int count = end_slot_ - slot_; count > 0) {
      const char* const address = pool_.row(page, row_in_page(p_, slot_ + lane() % BLOCK_KEYS), 0);
      gather_rows<BLOCK_KEYS, true>(memory_.stages[stage].keys, 0, &address, 0, count);
      cp_async_commit();
      if (!reads_once()) gather_rows<BLOCK_KEYS, true>(memory_.stages[stage].values, 0, &address, BLOCK_KEYS, count);
    } else {
      cp_async_commit();
    }
    cp_async_commit();
    slot_ += stride_;
  }

  const Params& p_;
  WarpMemory& memory_;
  Pool pool_;
  const int cache_row_;
  int slot_;  // the first of the next block to fetch
  const int end_slot_, stride_;
  int next_page_, stage_ = 0;
};
