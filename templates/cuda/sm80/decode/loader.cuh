// One warp's cp.async loads of keys and values, STAGES blocks ahead of its arithmetic.
#pragma once
#include "common/paged_kv.cuh"
#include "common/stream_k.cuh"
#include "sm80/decode/shared.cuh"

static_assert(2 * BLOCK_KEYS == WARP, "half of the lanes find a block's keys, and half its values");

class KvLoader {
 public:
  // This warp takes the blocks that start at `first_key`, `first_key + stride` and so on.
  template <class Load>
  DEVICE KvLoader(const Params& p, WarpMemory& memory, const Split& split, int kv_head, int first_key, int stride,
                  Load after_first_block)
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
    // All at once: a later use of a page may share its scoreboard with the caller's loads, and wait for those too.
    const char* addresses[STAGES];
    UNROLL for (int i = 0; i < STAGES; i++) addresses[i] = address_in(pages[i], slot_ + i * stride);
    fetch(0, addresses[0]);
    after_first_block();
    UNROLL for (int i = 1; i < STAGES; i++) fetch(i, addresses[i]);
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
    // The next page is loaded over this one. From a register of its own it would be moved, which waits for the load.
    const char* const address = address_in(next_page_, slot_);
    const int slot = slot_ + stride_ + lane() % BLOCK_KEYS;
    next_page_ = page_of(p_, cache_row_, slot, slot < end_slot_, next_page_);
    fetch(stage_, address);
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

  DEVICE const char* address_in(int page, int first_slot) const {
    const char* address = pool_.row(page, row_in_page(p_, first_slot + lane() % BLOCK_KEYS), 0);
    asm volatile("" : "+l"(address));  // or it is worked out only at its use, and the page lives that long
    return address;
  }

  // Always two groups of copies, empty ones too, since the waits count groups.
  DEVICE void fetch(int stage, const char* address) {
    if (const int count = end_slot_ - slot_; count > 0) {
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
