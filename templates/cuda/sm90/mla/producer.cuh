// Finds the work tiles, and loads their queries and keys. All four warps of the PV warpgroup do this together.
#pragma once
#include "sm90/loaders.cuh"
#include "sm90/mla/shared.cuh"

// Gathers 16 rows to a warp. Half of the lanes find the rows' RoPE parts, and half their NoPE parts.
struct RowGather {
  static constexpr int ROWS = WARP / 2;

  DEVICE static int row() { return threadIdx.x / WARP * ROWS + lane() % ROWS; }
  DEVICE static bool finds_rope() { return lane() < ROWS; }

  // `count` of the block's rows exist.
  template <bool READ_ONCE> DEVICE static void into(Block& to, Barrier& full, const char* address, int count) {
    const int first_row = threadIdx.x / WARP * ROWS;
    gather_rows<ROWS, READ_ONCE>(to.rope, first_row, &address, 0, count - first_row);
    gather_rows<ROWS, READ_ONCE>(to.nope, first_row, &address, ROWS, count - first_row);
    full.expect_cp_async();
    __syncwarp();
    full.arrive_if(lane() == 0);
  }
};

// Each lane looks up one slot of a block: that of its row if it gathers, or else the first of its box.
constexpr bool GATHERS = LOADER == Loader::gather;
DEVICE int looked_up_row() { return GATHERS ? RowGather::row() : lane() * BOX_KEYS; }

DEVICE LanePages<1> look_up(const Params& p, const PageCursor& cursor, const BlockSource& from) {
  const bool paged = !GATHERS || p.page_table, used = looked_up_row() < min(from.keys_left(), BLOCK_KEYS);
  return {cursor, cursor.page(paged && used, paged ? 0 : from.cache_row)};
}

// By cp.async, for any page size.
DEVICE void load_keys(const Params& p, Block& to, Barrier& full, const Pool& k, const Pool& v, const BlockSource& from,
                      const LanePages<1>& pages) {
  const Pool pool = RowGather::finds_rope() ? k : v;
  const char* const key = pool.row(pages.numbers[0], pages.cursor.row(), from.kv_head);
  RowGather::into<READS_KEYS_ONCE>(to, full, key, from.keys_left());
}

// By TMA. Each warp asks for a quarter of the NoPE part's subtiles.
DEVICE void load_keys(const Params& p, Block& to, Barrier& full, const MappedTensor& k, const MappedTensor& v,
                      const BlockSource& from, const LanePages<1>& pages) {
  constexpr int SUBTILES = decltype(to.nope)::SUBTILES / WARPS_PER_GROUP;
  const int warp = uniform(threadIdx.x / WARP);
  full.arrive_and_expect_if(lane() == 0, sizeof(Block) / WARPS_PER_GROUP);
  if (warp == 0) BlockLoader<Loader::paged_tma, HEAD_DIM>(p, k, from, pages).copy_subtiles<1>(to.rope, 0, full);
  __syncwarp();
  BlockLoader<Loader::paged_tma, HEAD_DIM_V>(p, v, from, pages).copy_subtiles<SUBTILES>(to.nope, warp * SUBTILES, full);
  __syncwarp();
}

class Producer {
 public:
  DEVICE Producer(const Params& p, Shared& shared) : p_(p), shared_(shared), range_(p) {
    if (p.stream_k) range_.partition(shared.partition, [] { sync_warpgroup(); });
    else range_.take_whole(blockIdx.z);
  }

  DEVICE void fill_up_to(u32 end_item) {
    ROLLED for (; item_ < end_item && blocks_left_ >= 0; item_++) {
      if (blocks_left_ > 0) produce_keys();
      else produce_queries();
    }
  }

 private:
  DEVICE void produce_keys() {
    const BlockSource from = from_;
    const LanePages<1> pages = pages_;
    from_.slots.begin += BLOCK_KEYS;
    blocks_left_--;
    pages_ = look_up(p_, pages.cursor.after<BLOCK_KEYS>(p_), from_);
    shared_.pipe.wait_empty(item_);
    load_keys(p_, shared_.block(item_), shared_.pipe.full(item_), keys_in(p_, p_.k), values_in(p_, p_.v), from, pages);
  }

  DEVICE void produce_queries() {
    const WorkTile work = next_work();
    shared_.pipe.wait_empty(item_);
    if (threadIdx.x == 0) shared_.work(iter_) = work;
    __syncwarp();
    iter_++;
    blocks_left_ = work.blocks ? work.blocks : -1;
    if (work.blocks == 0) return shared_.pipe.full(item_).arrive_if(lane() == 0);

    const QTile tile = work.tile(p_);
    const int start = work.split.request.k_start;
    from_ = {uniform(cache_row(p_, work.split.request_index)),
             tile.kv_head,
             {uniform(start + work.split.keys.begin), uniform(start + work.split.keys.end)}};
    pages_ = look_up(p_, {p_, from_.cache_row, from_.slots.begin + looked_up_row()}, from_);
    const QueryRow row = tile.row(RowGather::row());
    const char* const query = RowGather::finds_rope()
                                  ? row.in(p_.q, p_.q_batch_stride, p_.q_row_stride, p_.q_head_stride)
                                  : row.in(p_.qv, p_.qv_batch_stride, p_.qv_row_stride, p_.qv_head_stride);
    RowGather::into<false>(shared_.block(item_), shared_.pipe.full(item_), query, tile.rows);
  }

  DEVICE WorkTile next_work() {
    for (WorkTile work; extra_rows_.next(p_, work.split) || range_.next(work.split);) {
      extra_rows_.follow(p_, work.split);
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
  u32 iter_ = 0, item_ = 0;
  int blocks_left_ = 0;  // of the current work tile; -1 after the last
  BlockSource from_ = {};
  LanePages<1> pages_ = {};  // for the next block
};
