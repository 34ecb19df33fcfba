// Splits the keys of tiles where whole ones would leave many CTAs idle. See docs/design/prefill.md.
//
// Tiles of like costs run in waves, one to each CTA, and only the last wave, the tail, can be short. All its tiles are
// split alike, so that their splits still share keys in L2. Among uneven tiles, it is the long ones that are split.
// If none is long beside a CTA's load, a few may still start late, behind whole waves. Those are then the tail.
#pragma once
#include "common/tiles/order.cuh"
#include "common/tiles/partial_tile.cuh"

constexpr int MIN_SPLIT_BLOCKS = HOPPER ? 2 : 3, MIN_SAVED_BLOCKS = 6;  // of a long tile
constexpr int MAX_WAVES_BEFORE_LATE_TILES = 2, MIN_LATE_BLOCKS = 8;

// For each of the tail's tiles, if they have this many blocks of keys.
DEVICE int splits_for(const Params& p, u32 tail_tiles, int blocks) {
  if (tail_tiles == 0 || blocks <= MAX_UNSPLIT_BLOCKS) return 1;
  if (2 * tail_tiles <= cluster_count()) {
    // Beyond this root, merging more splits takes longer than they save. Nor does it pay to shorten only some of them.
    const int limit = min(small_quotient(cluster_count(), tail_tiles), int(4 * sqrtf(blocks)));
    const int longest = small_quotient(blocks + limit - 1, limit);
    return small_quotient(blocks + longest - 1, longest);
  }
  // One more split than waves, which saves the time of one split.
  const int waves = small_quotient(cluster_count() - 1, cluster_count() - tail_tiles), splits = waves + 1;
  return splits * tail_tiles <= p.max_splits && blocks >= splits * waves * WAVE_OVERHEAD_BLOCKS ? splits : 1;
}

// Some tiles that follow whole waves in the order, and a typical cost among them.
struct Tail {
  int start, tiles, cost;
};

// The order ends with the shortest tiles.
DEVICE Tail last_wave(const TileOrder& order) {
  const int tiles = order.total < cluster_count() ? order.total : order.total % cluster_count();
  return {order.total - tiles, tiles, order.total > cluster_count() ? order.min_cost : order.max_cost};
}

// If more tiles cost over `limit / (waves + 1)` than so many waves hold, some CTA must exceed the limit. Shorter ones
// would start as late, so the tail goes down to a quarter of that cost, or to a half if those are too many to split.
DEVICE Tail late_tiles(const Params& p, const TileOrder& order, float limit) {
  const int waves = uniform(int(__fdividef(limit, order.max_cost))), cost = uniform(int(__fdividef(limit, waves + 1)));
  const int start = waves * cluster_count();
  if (waves > MAX_WAVES_BEFORE_LATE_TILES || order.total <= start || cost < MIN_LATE_BLOCKS * BLOCK_KEYS) return {};
  int above[3] = {};  // that cost, its half and its quarter
  ROLLED for (int first = 0; first < p.batch; first += WARP) {
    const RequestTiles mine(p, Request::read(p, first + lane()));
    UNROLL for (int i = 0; i < 3; i++) above[i] += mine.count - mine.count_cheaper_than(cost >> i);
  }
  const auto late = [&](int i) { return warp_sum(above[i]) * p.head_packs - start; };
  const int tiles = 2 * late(2) <= cluster_count() ? late(2) : late(1);
  if (late(0) <= 0 || 2 * tiles > cluster_count()) return {};
  return {start, tiles, cost};
}

DEVICE Splitting split_tail(const Params& p, const TileOrder& order, const Tail& tail) {
  const int each = splits_for(p, tail.tiles, min(ceil_div(tail.cost, BLOCK_KEYS), 1 << 19));
  // In the arms of a `?:`, NVRTC 13.0 would leave the omitted members undefined.
  if (each == 1) return {order.total};
  return {order.total - tail.tiles, tail.tiles * each, each, tail.start};
}

// Those of a request's tiles that cost more than a limit, for one pack of heads. All are split alike.
struct LongTiles {
  int count, splits;

  DEVICE LongTiles(const RequestTiles& all, int limit)
      : count(all.count - all.count_cheaper_than(limit + 1)),
        splits(small_quotient(all.cost(all.count - 1) - 1, limit) + 1) {}  // nearly right will do
};

// No CTA should get two pieces of more than half the limit. So the limit rises from the mean load until those fit one
// wave. The small tiles, which come last, even out the rest.
DEVICE Splitting split_long_tiles(const Params& p, TileOrder& order) {
  int blocks = uniform(max(int(order.mean_load / BLOCK_KEYS) + 1, MIN_SPLIT_BLOCKS));
  const RequestTiles of_first(p, Request::read(p, lane()));
  ROLLED for (; blocks * BLOCK_KEYS < order.max_cost; blocks += max(blocks / 16, 1)) {
    const int limit = blocks * BLOCK_KEYS;
    int long_tiles = 0, splits = 0, large = 0;
    RequestTiles mine = of_first;
    ROLLED for (int first = 0; first < p.batch; first += WARP) {
      if (first > 0) mine = RequestTiles(p, Request::read(p, first + lane()));
      const LongTiles longs(mine, limit);
      long_tiles += longs.count, splits += longs.count * longs.splits;
      large += mine.count - mine.count_cheaper_than(limit / 2 + 1) + longs.count * (longs.splits - 1);
    }
    if (warp_sum(large) * p.head_packs > cluster_count()) continue;
    const Splitting splitting{order.total - warp_sum(long_tiles) * p.head_packs, warp_sum(splits) * p.head_packs, 0, 0,
                              limit};
    order.leave_out_costs_above(p, limit, splitting.claims());
    return splitting;
  }
  return {order.total};
}

// A whole warp calls it, with a new order.
DEVICE Splitting choose_splits(const Params& p, TileOrder& order) {
  if (!CAN_SPLIT || !p.max_splits) return {order.total};
  Tail tail{};
  if (order.max_cost - order.min_cost <= order.max_cost / 4) {
    tail = last_wave(order);
  } else {
    // A long tile runs faster once the others have ended, so it must outlast them by a margin.
    const float unsplit_limit = (HOPPER ? 1.15f : 1.4f) * order.mean_load + MIN_SAVED_BLOCKS * BLOCK_KEYS;
    if (!any_lane(order.max_cost < unsplit_limit)) return split_long_tiles(p, order);
    if (HOPPER && order.goes_from_long_to_short()) tail = late_tiles(p, order, unsplit_limit);
  }
  return split_tail(p, order, tail);
}
