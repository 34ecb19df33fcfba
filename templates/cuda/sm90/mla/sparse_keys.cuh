// Loads the keys that a token's indices name, from a 16-bit cache or a packed one. docs/sparse.md has the layouts.
#pragma once
#include "sm90/mla/upcast.cuh"

// A packed key with a RoPE part: 512 fp8 channels, a float32 scale for each 128, and that part in bfloat16.
struct FloatScales {
  uint4 scales;

  DEVICE FloatScales(u32 address) : scales(load_chunk(address)) {}
  DEVICE u32 upcast(u32 four, int half, int subtile) const {
    const u32 bits[4] = {scales.x, scales.y, scales.z, scales.w};
    return upcast_scaled(four, half, __uint_as_float(bits[subtile / 2]));
  }
};

// One without: 448 fp8 channels and 64 of bfloat16. Behind all the page's keys, each has an exponent for each 64.
constexpr int EXPONENT_CHANNELS = 448, EXPONENT_ROW_BYTES = 576;
struct ExponentScales {
  uint2 exponents;

  DEVICE ExponentScales(u32 address) : exponents(load_half_chunk(address)) {}
  DEVICE u32 upcast(u32 four, int half, int subtile) const {
    const u32 exponent = (subtile < 4 ? exponents.x : exponents.y) >> subtile % 4 * 8 & 0xff;
    return upcast_scaled(four, half, __uint_as_float(exponent << 23));
  }
};

class KeyLoader {
 public:
  DEVICE static void prefetch(const Params&) {}

  DEVICE static const char* query_part(const Params& p, const QueryRow& row) {
    return row.in(p.q, p.q_batch_stride, 0, p.q_head_stride) + RowGather::finds_rope() * 2 * HEAD_DIM_V;
  }

  DEVICE void start(const Params& p, const Split& split, int) {
    token_ = uniform(split.request_index);
    key_ = uniform(split.keys.begin), end_ = uniform(split.keys.end);
    first_length_ = uniform(first_list_length(p, token_));
    index_ = look_up(p);
  }

  DEVICE void load_next(const Params& p, Shared& shared, u32 item) {
    const bool is_extra = in_extra_list();
    const u32 index = index_;
    key_ += BLOCK_KEYS;
    index_ = look_up(p);

    const bool exists = index < u32(is_extra ? p.extra_slots : p.slots);  // a negative one counts as huge
    const int page_size = is_extra ? p.extra_slots_per_page : p.slots_per_page;
    const u32 slot = exists ? index : 0;
    const u32 page = Divisor{u64(is_extra ? p.extra_by_slots_per_page : p.by_slots_per_page)}.quotient(slot);
    const u32 row = slot - page * page_size;
    const char* const cache = is_extra && p.extra_k ? p.extra_k : p.k;
    const char* const base = cache + page * (is_extra ? p.extra_page_stride : p.page_stride);
    const char* const key = base + row * (is_extra ? p.extra_slot_stride : p.slot_stride);
    const RowBits existing{__ballot_sync(ALL_LANES, exists) & 0xffff};

    shared.pipe.wait_empty(item);
    Block& to = shared.block(item);
    const u32 scales = to.nope.chunk(RowGather::row(), SCALES_CHUNK + lane() / RowGather::ROWS);
    if constexpr (!UPCASTS) {
      RowGather::into<false, KV_TYPE>(to, key + RowGather::finds_rope() * 2 * HEAD_DIM_V, existing);
    } else if constexpr (ROPE_DIM > 0) {
      RowGather::copy<false, HEAD_DIM_V>(to.nope, key, 0, existing);
      cp_async_16<false>(scales, key + HEAD_DIM_V, exists);
      RowGather::copy<false, 2 * larger(ROPE_DIM, 8)>(to.rope, key + HEAD_DIM_V + 16, 0, existing);
    } else {
      RowGather::copy<false, EXPONENT_CHANNELS>(to.nope, key, 0, existing);
      cp_async_8(scales, base + u64(page_size) * EXPONENT_ROW_BYTES + row * 8, exists);
      RowGather::copy<false, 128, EXPONENT_CHANNELS / 64>(to.nope, key + EXPONENT_CHANNELS, 0, existing);
    }
    shared.existing(item)[threadIdx.x / WARP] = existing.bits;
    RowGather::finish(shared.pipe.full(item));
  }

  DEVICE static void upcast(const Block& block) {
    if constexpr (ROPE_DIM > 0) upcast_rows<HEAD_DIM_V / 64, FloatScales>(block.nope);
    else upcast_rows<EXPONENT_CHANNELS / 64, ExponentScales>(block.nope);
  }

 private:
  DEVICE bool in_extra_list() const { return key_ >= first_length_; }

  // This lane's index in the block at `key_`, or -1.
  DEVICE int look_up(const Params& p) const {
    const int key = key_ + RowGather::row();
    const int* const entry = in_extra_list()
                                 ? p.extra_indices + token_ * p.extra_indices_stride + (key - extra_start(first_length_))
                                 : p.indices + token_ * p.indices_stride + key;
    return load_if(key < (in_extra_list() ? end_ : min(end_, first_length_)), entry, -1);
  }

  int token_ = 0, key_ = 0, end_ = 0, first_length_ = 0;
  int index_ = -1;  // for the next block
};
