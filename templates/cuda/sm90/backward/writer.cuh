// A writer is the thread that takes one consumer's results to global memory: its chunks of dQ at each step, and its dV
// and dK at the end of a tile.
#pragma once
#include "ptx/atomics.cuh"
#include "ptx/bulk_reduce.cuh"
#include "sm90/backward/producer.cuh"

class Writer {
 public:
  DEVICE Writer(const Params& p, Shared& shared, int consumer) : p_(p), shared_(shared), consumer_(consumer) {}

  DEVICE void run() {
    ROLLED for (u32 iter = 0;; iter++) {
      const Tile& tile = shared_.wait_for_tile(iter);
      if (tile.index < 0) return tma_store_wait();
      for_each_step(p_, tile.blocks, tile.part, [&](int block, int head) { add_dq(tile, block, head); });
      announce(tile);
      if (has_whole_groups(p_)) store_dv_and_dk(tile);
      else store_partial_dv_and_dk(tile);
      shared_.tile_pipe.empty(iter).arrive();
    }
  }

 private:
  // Unless the sums have been cleared, the tile with a block's first keys stores, and the others wait for it and add.
  // For the same bits on every run, each waits for the tile just before it.
  //
  // A tile only ever waits for one that was claimed earlier. That is running or done, so no wait can hang.
  DEVICE void add_dq(const Tile& tile, int block, int head) {
    const Scratch scratch{p_};
    u32* const semaphore = &scratch.semaphores(tile.first_block + block, head).of[consumer_];
    const bool is_first = !p_.clears_sums && block >= tile.fresh_blocks;
    const u32 awaited = p_.clears_sums || is_first ? 0 : p_.deterministic ? tile.index : 1;
    // Looking while the last step's chunks land makes a step shorter, but delays the tile that waits for those.
    const bool is_ready = !awaited || (p_.looks_early && load_acquire(semaphore) >= awaited);
    announce(tile);
    if (!is_ready) wait_for_count(semaphore, awaited);
    if (awaited) fence_proxy_async_global();
    ROLLED for (int i = consumer_; i < DQ_CHUNKS; i += CONSUMERS) {
      Chunk* const sums = &scratch.query_sums(tile.first_block + block, head).dq[i];
      copy_out([&](const OutBuffer& buffer) {
        if (is_first) bulk_store(sums, shared_address(&buffer), sizeof(Chunk));
        else bulk_add(sums, shared_address(&buffer), sizeof(Chunk));
      });
    }
    if (is_first || p_.deterministic) unannounced_ = semaphore;
  }

  DEVICE void announce(const Tile& tile) {
    if (!unannounced_) return;
    tma_store_wait();
    store_release(unannounced_, tile.index + 1);
    unannounced_ = nullptr;
  }

  DEVICE void store_dv_and_dk(const Tile& tile) {
    if (has_dv()) store_rounded<HEAD_DIM_V>({p_.dv, p_.dv_batch_stride, p_.dv_row_stride}, tile);
    if (has_dk()) store_rounded<HEAD_DIM>({p_.dk, p_.dk_batch_stride, p_.dk_row_stride}, tile);
  }

  template <int COLUMNS> DEVICE void store_rounded(const MappedTensor& tensor, const Tile& tile) {
    const Box box = key_box(tensor, tile, key_group_of(consumer_));
    UNROLL for (int first = 0; first < COLUMNS; first += OutBuffer::COLUMNS) {
      const Range columns{first, smaller(first + OutBuffer::COLUMNS, COLUMNS)};
      copy_out([&](const OutBuffer& buffer) { box.store_columns<Q_TYPE>(buffer.rounded, columns); });
    }
  }

  DEVICE void store_partial_dv_and_dk(const Tile& tile) {
    const Scratch scratch{p_};
    const int key = tile.keys(key_group_of(consumer_)).begin;
    KeySums& sums = scratch.key_sums(scratch.key_groups().first(tile.request_index) + key / GROUP_KEYS, tile.part);
    const auto store = [&](Chunk* chunks, int count) {
      ROLLED for (int i = 0; i < count; i++) {
        copy_out([&](const OutBuffer& buffer) {
          // A group past the request's end has the number of the next request's first.
          if (key < tile.request.k_length) bulk_store(chunks + i, shared_address(&buffer), sizeof(Chunk));
        });
      }
    };
    if (has_dv()) store(sums.dv, DV_CHUNKS);
    if (has_dk()) store(sums.dk, DK_CHUNKS);
  }

  template <class Copy> DEVICE void copy_out(Copy copy) {
    Pipeline<OUT_STAGES>& pipe = shared_.out_pipes[consumer_];
    pipe.wait_full(item_);
    fence_proxy_async();  // here it keeps no consumer waiting
    copy(shared_.outs[consumer_][pipe.stage(item_)]);
    tma_store_wait_read();
    pipe.empty(item_++).arrive();
  }

  DEVICE bool has_dv() const { return !SPLITS_ROLES || consumer_ == 0; }
  DEVICE bool has_dk() const { return !SPLITS_ROLES || consumer_ == 1; }

  const Params& p_;
  Shared& shared_;
  const int consumer_;
  u32 item_ = 0;
  u32* unannounced_ = nullptr;  // the semaphore of the last step, if other tiles wait for that
};
