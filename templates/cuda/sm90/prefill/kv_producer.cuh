// One warp streams each tile's keys through their pipeline, and another its values.
#pragma once
#include "sm90/prefill/block_iterator.cuh"

// The next tile is claimed this many blocks before the end of the current one: late, since a tile that is claimed early
// may be started late, but soon enough for its first loads to arrive in time.
constexpr int BLOCKS_OF_NOTICE = 2;

template <class Kind, bool ASKS_FOR_TILES, class Source>
DEVICE void stream_blocks(const Params& p, TileQueue& tiles, const Source& source, typename Kind::Buffers& buffers,
                          typename Kind::Pipe& pipe) {
  u32 item = 0;
  for (u32 turn = 0; uniform(tiles.take(turn).blocks); turn++) {
    const Tile& tile = tiles.peek(turn);
    const int blocks = uniform(tile.blocks), start = uniform(tile.request.k_start);
    BlockSource from{uniform(tile.cache_row),
                     uniform(tile.kv_head),
                     {start + uniform(tile.keys.begin), start + uniform(tile.keys.end)}};
    BlockWalk<Params> walk(p, tile, tile.keys.begin);
    if constexpr (BLOCK_MASK) from.slots.begin = start + walk.key();
    auto pages = Kind::Load::look_up(p, from);
    ROLLED for (int left = blocks; left > 0; left--, item++) {
      __syncwarp();
      if (ASKS_FOR_TILES && left == min(blocks, BLOCKS_OF_NOTICE) && threadIdx.x % (GATHERERS * WARP) == 0)
        tiles.ask_for_next();
      const typename Kind::Load load(p, source, from, pages);
      // A warp's loads return in order, so a look-up behind this block's copies would wait for them all.
      walk.next();
      from.slots.begin = BLOCK_MASK ? start + walk.key() : from.slots.begin + BLOCK_KEYS;
      pages = BLOCK_MASK ? Kind::Load::look_up(p, from) : Kind::Load::look_up_next(p, from, pages);
      Kind::deliver(load, buffers, pipe, item);
    }
  }
  if constexpr (LOADER == Loader::gather) wait_for_all_copies();
}

DEVICE void stream_keys(const Params& p, Shared& shared) {
  stream_blocks<Keys, true>(p, shared.tiles, keys_in(p, p.k), shared.keys, shared.key_pipe);
}

DEVICE void stream_values(const Params& p, Shared& shared) {
  stream_blocks<Values, false>(p, shared.tiles, values_in(p, p.v), shared.values, shared.value_pipe);
}

DEVICE void widen_blocks(Shared& shared) {
  for (u32 turn = 0, item = 0; uniform(shared.tiles.take(turn).blocks); turn++) {
    ROLLED for (int left = uniform(shared.tiles.peek(turn).blocks); left > 0; left--, item++) {
      Keys::widen(shared.keys, shared.key_pipe, item);
      Values::widen(shared.values, shared.value_pipe, item);
    }
  }
}
