// The producer warpgroup finds the CTA's splits, and gathers their queries and keys. A warp takes eight rows of an
// item.
#pragma once
#include "common/paged_kv.cuh"
#include "sm90/narrow/shared.cuh"

class Producer {
 public:
  DEVICE Producer(const Params& p, Shared& shared) : p_(p), shared_(shared) {}

  DEVICE void run() {
    WorkRange range(p_);
    if (p_.stream_k) range.partition(shared_.partition, [] { sync_warpgroup(); });
    else range.take_whole(blockIdx.z);
    ExtraRows extra_rows;
    ROLLED for (Split split; extra_rows.next(p_, split) || range.next(split);) {
      load(split);
      extra_rows.follow(p_, split);
    }
    shared_.pipe.wait_empty(item_);
    if (threadIdx.x == 0) shared_.splits[item_ % STAGES].rows = {0, 0};
    finish_item();
    cp_async_wait_all();
  }

 private:
  static constexpr int WARP_ROWS = BLOCK_KEYS / WARPS_PER_GROUP, BLOCKS_AT_ONCE = WARP / WARP_ROWS;

  // A lane has one row's addresses. The warp's lanes so cover its rows of several blocks.
  struct Rows {
    const char *nope, *rope;
    u32 existing;
  };

  DEVICE static int first_row() { return threadIdx.x / WARP * WARP_ROWS; }

  DEVICE void load(const Split& split) {
    const int start = split.request.k_start, row = first_row() + lane() % WARP_ROWS;
    const int cache_row = ::cache_row(p_, split.request_index);
    const Range seen = {start + split.request.first_seen_key(p_), start + split.keys.end};
    int slot = start + split.keys.begin + lane() / WARP_ROWS * BLOCK_KEYS + row;
    const auto is_seen = [&] { return slot >= seen.begin && slot < seen.end; };
    int page = page_of(p_, cache_row, slot, is_seen());

    const QTile tile(p_, split, blockIdx.x);
    const QueryRow query = tile.row(row);
    Rows rows = {query.in(p_.qv, p_.qv_batch_stride, p_.qv_row_stride, p_.qv_head_stride),
                 query.in(p_.q, p_.q_batch_stride, p_.q_row_stride, p_.q_head_stride),
                 __ballot_sync(ALL_LANES, row < tile.rows)};
    shared_.pipe.wait_empty(item_);
    if (threadIdx.x == 0) hand_over(split);
    gather(rows, 0);

    ROLLED for (int block = 0, blocks = uniform(split.blocks()); block < blocks; block++) {
      if (block % BLOCKS_AT_ONCE == 0) {
        const int in_page = row_in_page(p_, slot);
        rows = {values_in(p_, p_.v).row(page, in_page, tile.kv_head),
                keys_in(p_, p_.k).row(page, in_page, tile.kv_head), __ballot_sync(ALL_LANES, is_seen())};
        slot += BLOCKS_AT_ONCE * BLOCK_KEYS;
        page = page_of(p_, cache_row, slot, is_seen());
      }
      shared_.pipe.wait_empty(item_);
      gather(rows, block % BLOCKS_AT_ONCE * WARP_ROWS);
    }
  }

  DEVICE void hand_over(const Split& split) {
    shared_.splits[item_ % STAGES] = split;
    if (split.is_partial()) shared_.partial.splits[shared_.partial.count++] = split;
  }

  DEVICE void gather(const Rows& rows, int first_lane) {
    Block& to = shared_.blocks[item_ % STAGES];
    const RowBits existing{rows.existing >> first_lane};
    gather_rows<WARP_ROWS, true>(to.nope, first_row(), &rows.nope, first_lane, existing);
    gather_rows<WARP_ROWS, true>(to.rope, first_row(), &rows.rope, first_lane, existing);
    finish_item();
  }

  DEVICE void finish_item() { shared_.pipe.full(item_++).warp_arrive_after_cp_async(); }

  const Params& p_;
  Shared& shared_;
  u32 item_ = 0;
};
