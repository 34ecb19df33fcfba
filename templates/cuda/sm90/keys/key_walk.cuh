// Walks a request's keys in their order, through pages or along a row of the cache.
#pragma once
#include "ptx/cluster.cuh"
#include "sm90/keys/gather.cuh"
#include "sm90/loaders.cuh"

constexpr bool GATHERS = LOADER == Loader::gather;

// By TMA, a warp takes one box, or two of eight keys, and of that as many subtiles as leave the others their share. So
// it needs no other lane's page. Columns past the tensor's come as zeros.
constexpr int SUBTILE_BYTES = BLOCK_KEYS * SWIZZLE_BYTES, WARP_KEYS = larger(BOX_KEYS, BLOCK_KEYS / WARPS_PER_GROUP);
constexpr int NOPE_SUBTILES = round_up(STAGE_COLUMNS * bytes_of(KV_TYPE) / SWIZZLE_BYTES, WARPS_PER_GROUP);
constexpr int WARPS_PER_BOX = WARPS_PER_GROUP * WARP_KEYS / BLOCK_KEYS;

// Each lane knows one slot of a block: that of its row if it gathers, or else the first of a box.
struct Slot {
  int page, row;
};

struct FoundBlock {
  BlockSource from;
  Slot slot;

  // By cp.async, for any page size.
  template <int COLUMNS> DEVICE void gather(Block& to, const Pool& pool) const {
    const char* const key = pool.row(slot.page, slot.row, from.kv_head);
    RowGather::into<READS_KEYS_ONCE, KV_TYPE, COLUMNS>(to, key,
                                                       RowBits{__ballot_sync(ALL_LANES, slot.page != NO_PAGE)});
  }

  // This warp's share of a NoPE part, or of a RoPE part, which is a single subtile.
  template <int SUBTILES, class Tile>
  DEVICE void copy_share(Tile& to, const MappedTensor& tensor, Barrier& full) const {
    constexpr int COUNT = ceil_div(SUBTILES, CLUSTER_CTAS * WARPS_PER_BOX);
    const int warp = uniform(threadIdx.x / WARP),
              first = (cluster_rank() * WARPS_PER_BOX + warp % WARPS_PER_BOX) * COUNT;
    if (SUBTILES == 1 && first > 0) return;
    UNROLL for (int i = 0; i < WARP_KEYS / BOX_KEYS; i++) {
      const int first_key = warp / WARPS_PER_BOX * WARP_KEYS + i * BOX_KEYS;
      const Box box = box_of(tensor, first_key, i);
      if (elect_one()) {
        UNROLL for (int n = 0; n < COUNT; n++)
            box.load_subtile<KV_TYPE, READS_KEYS_ONCE>(to, first + n, first_key, full);
      }
      __syncwarp();
    }
  }

  DEVICE Box box_of(const MappedTensor& tensor, int first_key, int source_lane) const {
    if constexpr (LOADER == Loader::tma) return Box(tensor, from.cache_row, from.kv_head, from.slots);
    const int page = shuffle(slot.page, source_lane), row = shuffle(slot.row, source_lane);
    if (from.keys_left() >= BLOCK_KEYS) return Box(tensor, from.kv_head, page, row);
    return Box(tensor, from.kv_head, page, Range{row, row + max(from.keys_left() - first_key, 0)});
  }
};

class KeyWalk {
 public:
  DEVICE void start(const Params& p, const WorkTile& work) {
    const int start = work.request().k_start;
    from_ = {uniform(work.cache_row(p)),
             work.tile(p).kv_head,
             {uniform(start + work.keys().begin), uniform(start + work.keys().end)}};
    cursor_ = {p, from_.cache_row, from_.slots.begin + looked_up_row()};
    look_up(p, work.request().first_seen_key(p) - work.keys().begin);
  }

  // Gives this block, and asks for the pages of the next.
  DEVICE FoundBlock advance(const Params& p) {
    const FoundBlock block{from_, {page_, LOADER == Loader::tma ? 0 : cursor_.row()}};
    from_.slots.begin += BLOCK_KEYS;
    cursor_ = cursor_.after<BLOCK_KEYS>(p);
    look_up(p);
    return block;
  }

  // One that `advance` gave so many times ago.
  DEVICE FoundBlock earlier(int blocks, Slot slot) const {
    return {{from_.cache_row, from_.kv_head, {from_.slots.begin - blocks * BLOCK_KEYS, from_.slots.end}}, slot};
  }

 private:
  DEVICE static int looked_up_row() {
    return GATHERS ? RowGather::row() : threadIdx.x / WARP / WARPS_PER_BOX * WARP_KEYS + lane() * BOX_KEYS % WARP_KEYS;
  }

  DEVICE void look_up(const Params& p, int unseen = 0) {
    const bool paged = !GATHERS || p.page_table;
    const bool used = looked_up_row() < from_.keys_left() && looked_up_row() + (GATHERS ? 1 : BOX_KEYS) > unseen;
    if constexpr (LOADER != Loader::tma) page_ = cursor_.page(paged && used, used ? from_.cache_row : NO_PAGE);
  }

  BlockSource from_ = {};
  PageCursor cursor_ = {};
  int page_ = 0;
};
