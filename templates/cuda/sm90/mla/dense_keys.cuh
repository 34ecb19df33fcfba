// Loads a request's keys in their order, from pages or from a row of the cache.
#pragma once
#include "sm90/loaders.cuh"
#include "sm90/mla/upcast.cuh"

// Each lane looks up one slot of a block: that of its row if it gathers, or else the first of its box.
constexpr bool GATHERS = LOADER == Loader::gather;
static_assert(GATHERS || !UPCASTS, "a warp upcasts the rows that it has gathered");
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
  RowGather::into<READS_KEYS_ONCE, KV_TYPE>(to, key, from.keys_left() - RowGather::first_row());
  RowGather::finish(full);
}

// By TMA. Each warp asks for a quarter of the NoPE part's subtiles.
template <class AnyBlock> DEVICE void load_keys(const Params& p, AnyBlock& to, Barrier& full, const MappedTensor& k,
                                                const MappedTensor& v, const BlockSource& from,
                                                const LanePages<1>& pages) {
  constexpr int SUBTILES = decltype(to.nope)::SUBTILES / WARPS_PER_GROUP;
  const int warp = uniform(threadIdx.x / WARP);
  full.arrive_and_expect_if(lane() == 0, sizeof(Block) / WARPS_PER_GROUP);
  if (warp == 0) BlockLoader<Loader::paged_tma, ROPE_DIM>(p, k, from, pages).copy_subtiles<1>(to.rope, 0, full);
  __syncwarp();
  BlockLoader<Loader::paged_tma, HEAD_DIM_V>(p, v, from, pages).copy_subtiles<SUBTILES>(to.nope, warp * SUBTILES, full);
  __syncwarp();
}

class KeyLoader {
 public:
  DEVICE static void prefetch(const Params& p) {
    prefetch_tensor_map(p.k);
    prefetch_tensor_map(p.v);
  }

  DEVICE static const char* query_part(const Params& p, const QueryRow& row) {
    return RowGather::finds_rope() ? row.in(p.q, p.q_batch_stride, p.q_row_stride, p.q_head_stride)
                                   : row.in(p.qv, p.qv_batch_stride, p.qv_row_stride, p.qv_head_stride);
  }

  DEVICE void start(const Params& p, const Split& split, int kv_head) {
    const int start = split.request.k_start;
    from_ = {uniform(cache_row(p, split.request_index)),
             kv_head,
             {uniform(start + split.keys.begin), uniform(start + split.keys.end)}};
    pages_ = look_up(p, {p, from_.cache_row, from_.slots.begin + looked_up_row()}, from_);
  }

  DEVICE void load_next(const Params& p, Shared& shared, u32 item) {
    const BlockSource from = from_;
    const LanePages<1> pages = pages_;
    from_.slots.begin += BLOCK_KEYS;
    pages_ = look_up(p, pages.cursor.after<BLOCK_KEYS>(p), from_);
    shared.pipe.wait_empty(item);
    load_keys(p, shared.block(item), shared.pipe.full(item), keys_in(p, p.k), values_in(p, p.v), from, pages);
  }

  DEVICE static void upcast(const Block& block) { upcast_both_parts(block); }

 private:
  BlockSource from_ = {};
  LanePages<1> pages_ = {};  // for the next block
};
