// Loads the keys that a token's indices name, from a 16-bit cache or a packed one. docs/sparse.md has the layouts.
#pragma once
#include "sm90/keys/index_walk.cuh"
#include "sm90/wide/upcast.cuh"

class KeyLoader {
 public:
  DEVICE static void prefetch(const Params&) {}

  DEVICE static const char* query_part(const Params& p, const QueryRow& row) {
    return row.in(p.q, p.q_batch_stride, 0, p.q_head_stride) + RowGather::finds_rope() * 2 * HEAD_DIM_V;
  }

  DEVICE void start(const Params& p, const WorkTile& work) { walk_.start(p, work); }

  // Finding the keys takes a tenth of a block's time, so it is done while the warpgroup would wait for its product.
  DEVICE void prepare_next(const Params& p) {
    const ListedKey key = walk_.advance(p);
    key_ = key.address, existing_ = key.of_warp(), is_prepared_ = true;
    exponents_ = key.page + u64(key.page_size) * PACKED_ROW_BYTES + key.row * 8;
  }

  DEVICE void load_next(const Params& p, Shared& shared, u32 item, bool) {
    if (!is_prepared_) prepare_next(p);
    is_prepared_ = false;
    shared.pipe.wait_empty(item);
    Block& to = shared.block(item);
    shared.existing(item)[threadIdx.x / WARP] = existing_.bits;
    if constexpr (UPCASTS) {
      const u32 exponents = to.nope.chunk(RowGather::row(), EXPONENTS_CHUNK + lane() / RowGather::ROWS);
      RowGather::copy<false, FP8_CHANNELS>(to.nope, key_, 0, existing_);
      cp_async_8(exponents, exponents_, existing_.bits >> lane() % RowGather::ROWS & 1);
      RowGather::copy<false, 128, FP8_CHANNELS / 64>(to.nope, key_ + FP8_CHANNELS, 0, existing_);
    } else {
      if constexpr (ROPE_DIM > 0)
        RowGather::copy<false, 2 * larger(ROPE_DIM, 8)>(to.rope, key_ + 2 * NOPE_DIM, 0, existing_);
      RowGather::copy<false, 2 * NOPE_DIM>(to.nope, key_, 0, existing_);
    }
    shared.pipe.full(item).warp_arrive_after_cp_async();
  }

 private:
  IndexWalk walk_;
  const char *key_ = nullptr, *exponents_ = nullptr;
  RowBits existing_ = {};
  bool is_prepared_ = false;
};
