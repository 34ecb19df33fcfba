// Finds the work tiles, and loads their queries, keys and values. All four warps of the PV warpgroup do this together.
// `KeyLoader` is one of those in keys/.
#pragma once
#include "sm90/wide/upcast.cuh"

class Producer {
 public:
  DEVICE Producer(const Params& p, Shared& shared) : p_(p), shared_(shared), scheduler_(p, shared.scheduler) {}

  // With WITHIN_TILE it stops short of the next work tile, whose code is long.
  template <bool WITHIN_TILE = false> DEVICE void fill_up_to(u32 end_item) {
    ROLLED for (; item_ < end_item && items_left_ >= WITHIN_TILE; item_++) {
      const bool is_block = WITHIN_TILE || items_left_ > 0;
      if (is_block) produce_block();
      else produce_queries();
      if constexpr (UPCASTS) pending_ = pending_ << 1 | is_block;
    }
  }

  // At most once between two blocks.
  DEVICE void prepare_next() {
    if (items_left_ > 0) keys_.prepare_next(p_);
  }

  // Over an fp8 cache, this does the PV warpgroup's share of making the items ready that `fill_up_to` has begun.
  DEVICE void upcast_up_to(u32 end_item) {
    ROLLED while (UPCASTS && pending_ > 1) {
      const u32 later = pending_ >= 8 ? 2 : pending_ >> 2, item = item_ - 1 - later;
      if (item >= end_item) return;
      const bool is_block = pending_ >> later & 1;
      const int first = is_block ? QK_UPCAST_STEPS : Q_TYPE == Type::e4m3 ? 0 : UPCAST_STEPS;
      upcast_share(shared_, item, {first, UPCAST_STEPS});
      pending_ = pending_ & low_bits(later) | 1 << later;
    }
  }

 private:
  DEVICE void produce_block() {
    const bool is_last = --items_left_ == 0;
    if (is_last) scheduler_.look_ahead(p_);
    keys_.load_next(p_, shared_, item_, is_last);
  }

  DEVICE void produce_queries() {
    shared_.pipe.wait_empty(item_);
    const WorkTile& work = scheduler_.next(p_, shared_.scheduler, iter_, shared_.work(iter_));
    iter_++;
    const int blocks = uniform(work.block_count());
    items_left_ = blocks ? blocks << has_own_values(p_) : -1;
    if (blocks) {
      const auto tile = work.tile(p_);
      keys_.start(p_, work);
      const char* const query = KeyLoader::query_part(p_, tile.row(RowGather::row()));
      RowGather::into<false, Q_TYPE>(shared_.block(item_), query, tile.rows - RowGather::first_row());
    }
    shared_.pipe.full(item_).warp_arrive_after_cp_async();
  }

  const Params& p_;
  Shared& shared_;
  Scheduler scheduler_;
  KeyLoader keys_;
  u32 iter_ = 0, item_ = 0;
  u32 pending_ = 1;     // below a leading 1, a bit for each item that is not yet upcast: whether it is a block
  int items_left_ = 0;  // of the current work tile; -1 after the last
};
