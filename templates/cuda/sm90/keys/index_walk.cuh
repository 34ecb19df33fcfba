// Walks a token's lists of indices, a block at a time. Each lane finds the key of one of its warp's 16 rows.
#pragma once
#include "common/index_lists.cuh"
#include "sm90/keys/gather.cuh"

struct ListedKey {
  bool exists;
  const char *page, *address;  // those of slot 0, if it does not exist
  u32 row, page_size;

  DEVICE RowBits of_warp() const { return {__ballot_sync(ALL_LANES, exists) & 0xffff}; }
};

class IndexWalk {
 public:
  DEVICE void start(const Params& p, const WorkTile& work) {
    token_ = uniform(work.request_index());
    key_ = uniform(work.keys().begin), end_ = uniform(work.keys().end);
    first_length_ = uniform(first_list_length(p, token_));
    index_ = look_up(p);
  }

  // Gives this block's key, and asks for the next index.
  DEVICE ListedKey advance(const Params& p) {
    const bool is_extra = in_extra_list();
    const u32 index = index_;
    key_ += BLOCK_KEYS;
    index_ = look_up(p);

    const bool exists = index < u32(is_extra ? p.extra_slots : p.slots);  // a negative one counts as huge
    const u32 page_size = is_extra ? p.extra_slots_per_page : p.slots_per_page, slot = exists ? index : 0;
    const u32 page = Divisor{u64(is_extra ? p.extra_by_slots_per_page : p.by_slots_per_page)}.quotient(slot);
    const u32 row = slot - page * page_size;
    const char* const cache = is_extra && p.extra_k ? p.extra_k : p.k;
    const char* const base = cache + page * (is_extra ? p.extra_page_stride : p.page_stride);
    return {exists, base, base + row * (is_extra ? p.extra_slot_stride : p.slot_stride), row, page_size};
  }

 private:
  DEVICE bool in_extra_list() const { return key_ >= first_length_; }

  // This lane's index in the block at `key_`, or -1.
  DEVICE int look_up(const Params& p) const {
    const int key = key_ + RowGather::row();
    const int* const entry =
        in_extra_list() ? p.extra_indices + token_ * p.extra_indices_stride + (key - extra_start(first_length_))
                        : p.indices + token_ * p.indices_stride + key;
    return load_if(key < (in_extra_list() ? end_ : min(end_, first_length_)), entry, -1);
  }

  int token_ = 0, key_ = 0, end_ = 0, first_length_ = 0;
  int index_ = -1;  // for the next block
};
