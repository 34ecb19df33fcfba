// Finds the work tiles, and loads their queries and keys. All four warps of the PV warpgroup do this together.
// `KeyLoader` is that of dense_keys.cuh or of sparse_keys.cuh.
#pragma once
#include "sm90/mla/upcast.cuh"

class Producer {
 public:
  DEVICE Producer(const Params& p, Shared& shared) : p_(p), shared_(shared), range_(p) {
    if (p.stream_k) range_.partition(shared.partition, [] { sync_warpgroup(); });
    else if (INDICES) range_.take_every(blockIdx.z, gridDim.z);
    else range_.take_whole(blockIdx.z);
  }

  DEVICE void fill_up_to(u32 end_item) {
    ROLLED for (; item_ < end_item && blocks_left_ >= 0; item_++) {
      const bool is_keys = blocks_left_ > 0;
      if (is_keys) blocks_left_--, keys_.load_next(p_, shared_, item_);
      else produce_queries();
      if constexpr (UPCASTS) pending_ = pending_ << 1 | (is_keys || (Q_TYPE == Type::e4m3 && blocks_left_ > 0));
    }
  }

  // Over an fp8 cache, this makes the stages full that `fill_up_to` has begun.
  DEVICE void upcast_up_to(u32 end_item) {
    ROLLED while (UPCASTS && pending_ > 1) {
      const u32 later = pending_ >= 8 ? 2 : pending_ >> 2, item = item_ - 1 - later;
      if (item >= end_item) return;
      if (later == 0) cp_async_wait<0>();
      else if (later == 1) cp_async_wait<1>();
      else cp_async_wait<2>();
      __syncwarp();
      if (pending_ >> later & 1) KeyLoader::upcast(shared_.block(item));
      pending_ = pending_ & low_bits(later) | 1 << later;
      fence_proxy_async();
      __syncwarp();
      shared_.pipe.full(item).arrive_if(lane() == 0);
    }
  }

 private:
  DEVICE void produce_queries() {
    const WorkTile work = next_work();
    shared_.pipe.wait_empty(item_);
    if (threadIdx.x == 0) shared_.work(iter_) = work;
    __syncwarp();
    iter_++;
    blocks_left_ = work.blocks ? work.blocks : -1;
    if (work.blocks) {
      const QTile tile = work.tile(p_);
      keys_.start(p_, work.split, tile.kv_head);
      const char* const query = KeyLoader::query_part(p_, tile.row(RowGather::row()));
      RowGather::into<false, Q_TYPE>(shared_.block(item_), query, tile.rows - RowGather::first_row());
    }
    RowGather::finish(shared_.pipe.full(item_));
  }

  DEVICE WorkTile next_work() {
    for (WorkTile work; (!INDICES && extra_rows_.next(p_, work.split)) || range_.next(work.split);) {
      if constexpr (!INDICES) extra_rows_.follow(p_, work.split);
      const QTile tile = work.tile(p_);
      if (uniform(tile.rows) <= 0) continue;
      work.split.keys.end = min(work.split.keys.end, work.split.request.keys_seen_by_any(p_, tile.tokens()).end);
      work.blocks = uniform(work.split.blocks());
      return work;
    }
    return {};
  }

  const Params& p_;
  Shared& shared_;
  WorkRange range_;
  ExtraRows extra_rows_;
  KeyLoader keys_;
  u32 iter_ = 0, item_ = 0;
  u32 pending_ = 1;      // below a leading 1, a bit for each item that is not yet full: whether it is fp8
  int blocks_left_ = 0;  // of the current work tile; -1 after the last
};
