// The warps that load each tile's keys and values into their pipelines, and those that upcast an fp8 cache.
#pragma once
#include "common/tiles/block_iterator.cuh"
#include "sm90/prefill/shared.cuh"

// The next tile is claimed this many blocks before the end of the current one: late, since a tile that is claimed early
// may be started late, but soon enough for its first loads to arrive in time.
constexpr int LOOKAHEAD_BLOCKS = 2;

// The CTAs bring its start into L2 together, while they work out their first tiles.
DEVICE void prefetch_page_table(const Params& p) {
  const int entry = (lane() * gridDim.x + blockIdx.x) * 32;
  if (LOADER != Loader::tma && entry < p.batch * p.page_table_stride) prefetch_to_l2(p.page_table + entry);
}

template <class Kind, bool REQUESTS_TILES, class Source>
DEVICE void produce_blocks(const Params& p, TileQueue& tiles, const Source& source, typename Kind::Buffers& buffers,
                           typename Kind::Pipe& pipe) {
  u32 item = 0;
  for (u32 iter = 0; uniform(tiles.wait(iter).blocks); iter++) {
    const Tile& tile = tiles.peek(iter);
    const int blocks = uniform(tile.blocks), start = uniform(tile.request.k_start);
    BlockSource from{uniform(tile.cache_row),
                     uniform(tile.kv_head),
                     {start + uniform(tile.keys.begin), start + uniform(tile.keys.end)},
                     p.group_size == PACKED_HEADS && uniform(tile.request.q_length) <= TILE_TOKENS};
    BlockIterator<Params> iterator(p, tile, tile.keys.begin);
    if constexpr (BLOCK_MASK) from.slots.begin = start + iterator.key();
    auto pages = Kind::Load::look_up(p, from, uniform(tile.request.first_seen_key(p)) - iterator.key());
    ROLLED for (int left = blocks; left > 0; left--, item++) {
      __syncwarp();
      if (REQUESTS_TILES && left == min(blocks, LOOKAHEAD_BLOCKS) && threadIdx.x % (GATHER_WARPS * WARP) == 0)
        tiles.request_next();
      const typename Kind::Load load(p, source, from, pages);
      // A warp's loads return in order, so a look-up behind this block's copies would wait for them all.
      iterator.next();
      from.slots.begin = BLOCK_MASK ? start + iterator.key() : from.slots.begin + BLOCK_KEYS;
      pages = BLOCK_MASK ? Kind::Load::look_up(p, from, 0) : Kind::Load::look_up_next(p, from, pages);
      Kind::produce(load, buffers, pipe, item);
    }
  }
  if constexpr (LOADER == Loader::gather) cp_async_wait_all();
}

DEVICE void produce_keys(const Params& p, Shared& shared) {
  produce_blocks<Keys, true>(p, shared.tiles, keys_in(p, p.k), shared.keys, shared.key_pipe);
}

DEVICE void produce_values(const Params& p, Shared& shared) {
  produce_blocks<Values, false>(p, shared.tiles, values_in(p, p.v), shared.values, shared.value_pipe);
}

DEVICE void upcast_blocks(Shared& shared) {
  for (u32 iter = 0, item = 0; uniform(shared.tiles.wait(iter).blocks); iter++) {
    ROLLED for (int left = uniform(shared.tiles.peek(iter).blocks); left > 0; left--, item++) {
      Keys::upcast(shared.keys, shared.key_pipe, item);
      Values::upcast(shared.values, shared.value_pipe, item);
    }
  }
}
