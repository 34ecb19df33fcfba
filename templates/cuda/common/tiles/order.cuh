// Turns the lengths into tiles, on the device and with no preparing launch.
//
// Every CTA works out the same order of tiles, and claims the next from a counter in global memory. Most heads go
// request by request and head by head, so that the tiles running at one time share their keys in L2. The last few heads
// of all requests are held back, and go longest tile first, so that all SMs finish together.
#pragma once
#include "common/tiles/tile.cuh"

// Under num_splits=1, a token's blocks of keys must start at the same keys in any call. Multiples of a block's size do,
// but with large blocks a short window would span one more. So there its tile is the same in any call, and the blocks
// start at that tile's window.
DEVICE bool has_anchored_tiles(const Params& p) { return ANCHORS_BLOCKS && p.one_result; }

// One request's tiles for one pack of heads. They are counted back from its last token, so the one that is short of
// queries is the first, which sees the fewest keys. Under a block mask they start at token 0, as its rows do. Anchored
// tiles start at positions that are multiples of their size, so the first may start before the request.
class RequestTiles {
 public:
  DEVICE RequestTiles(const Params& p, const Request& request) {
    count = request.q_length > p.decode_tokens ? ceil_div(request.q_length, TILE_TOKENS) : 0;
    first_token_ = BLOCK_MASK ? 0 : round_up(request.q_length, HOPPER ? GROUP_TOKENS : 1) - count * TILE_TOKENS;
    if (has_anchored_tiles(p) && count > 0) {
      const int past = (request.k_length - request.q_length) % TILE_TOKENS;
      first_token_ = past < 0 ? -past - TILE_TOKENS : -past;
      count = ceil_div(request.q_length - first_token_, TILE_TOKENS);
    }
    const int left = min(p.window_left, request.k_length),
              right = min(p.window_right, request.k_length + request.q_length);
    max_keys_ = min(min(left + right, p.chunk ? p.chunk : request.k_length) + TILE_TOKENS, request.k_length);
    reach_ = request.k_length - request.q_length + first_token_ + TILE_TOKENS + right;
  }

  int count;

  DEVICE int first_token(int tile) const { return first_token_ + tile * TILE_TOKENS; }

  // Roughly the keys that a tile reads. It never falls from one tile to the next, and only the order depends on it.
  DEVICE int cost(int tile) const { return clamp(reach_ + tile * TILE_TOKENS, 0, max_keys_); }

  DEVICE int count_cheaper_than(int limit) const {
    if (limit > max_keys_) return count;
    return limit <= max(reach_, 0) ? 0 : min(ceil_div(limit - reach_, TILE_TOKENS), count);
  }

 private:
  int first_token_, reach_, max_keys_;
};

DEVICE Tile describe_tile(const Params& p, const Request& request, int index, int head_pack, int first_token) {
  const int end_token = first_token + TILE_TOKENS, edge = request.visible_keys(p, first_token).begin;
  Range keys = request.keys_seen_by_any(p, {max(first_token, 0), end_token});
  const int origin = !ANCHORS_BLOCKS ? 0 : (p.one_result ? edge : keys.begin) & -ANCHOR_KEYS;
  keys = {int(keys.begin - u32(keys.begin - origin) % BLOCK_KEYS), max(keys.end, keys.begin)};
  if (has_anchored_tiles(p)) first_token = max(first_token, 0);
  const int head = head_pack * PACKED_HEADS, blocks = max(ceil_div(keys.size(), BLOCK_KEYS), 1);
  const int kv_head = small_quotient(head, p.group_size);
  return {request, index,
          head,    first_token,
          blocks,  keys,
          kv_head, cache_row(p, index),
          -1,      ANCHORS_BLOCKS ? min(end_token, request.q_length) : 0};
}

// The order is a series of passes over the batch. Each takes some heads, and of those the tiles in a band of costs.
// A whole warp uses this together, a request to a lane.
class TileOrder {
 public:
  DEVICE TileOrder(const Params& p, int ctas) {
    int tiles = 0;
    float work = 0, shared_work = 0;  // the second is over keys that all of a request's tiles read
    // A lane's requests are neighbours, so that few of its reads miss L1.
    ROLLED for (int per_lane = ceil_div(p.batch, WARP), i = 0; i < per_lane; i++) {
      const RequestTiles mine(p, Request::read_at_once(p, lane() * per_lane + i));
      if (mine.count == 0) continue;
      tiles += mine.count;
      work += mine.count * (BLOCK_KEYS + 0.5f * (mine.cost(0) + mine.cost(mine.count - 1)));
      shared_work += float(mine.count) * mine.cost(0);
      min_cost = min(min_cost, mine.cost(0));
      max_cost = max(max_cost, mine.cost(mine.count - 1));
    }
    min_cost = -warp_max(-min_cost);
    max_cost_left_ = max_cost = warp_max(max_cost);
    total = warp_sum(tiles) * p.head_packs;

    // Hold back enough to keep everyone busy for as long as the longest tile takes. Where a request's tiles are of like
    // costs, few are short enough to even out the end. Sorting then keeps them together, so more can be held back.
    work = lanes_sum<1, WARP>(work), mean_load = __fdividef(work * p.head_packs, ctas);
    const int held_waves = HOPPER && 2 * lanes_sum<1, WARP>(shared_work) > work ? 4 : 1;
    const float needed = __fdividef(float(held_waves * ctas) * (BLOCK_KEYS + max_cost_left_), work + 1);
    heads_ = {0, p.head_packs - uniform(min(int(needed) + 1, p.head_packs))};
    if (heads_.end == 0) start_next_band(p);
  }

  int total, min_cost = MAX_INT, max_cost = 0;
  float mean_load;  // the cost of all tiles, with a block each for starting and ending it, over the CTAs

  // Before any `find`: whether all heads are held back.
  DEVICE bool goes_from_long_to_short() const { return costs_.end != MAX_INT; }

  // Before any `find`. All heads are then held back, as no tile is short beside the load.
  DEVICE void leave_out_costs_above(const Params& p, int cost, int claims) {
    heads_ = {0, 0}, costs_.end = MAX_INT, max_cost_left_ = cost;
    start_next_band(p);
    // Beside the splits, a wave's whole tiles end early in any order. Elsewhere an SM has several CTAs to even out.
    if (HOPPER && claims <= cluster_count()) costs_.begin = 0;
  }

  // Before `find`. Lanes differ only in their requests, so one lane's copy of the order can be kept for all.
  DEVICE TileOrder resumed(const Params& p) const {
    TileOrder mine = *this;
    mine.heads_ = {uniform(heads_.begin), uniform(heads_.end)},
    mine.costs_ = {uniform(costs_.begin), uniform(costs_.end)};
    mine.max_cost_left_ = uniform(max_cost_left_);
    mine.first_request_ = uniform(first_request_), mine.first_index_ = uniform(first_index_);
    mine.request_ = Request::read(p, mine.first_request_ + lane());
    return mine;
  }

  // Calls `found` in one lane. `index` must be below `total`, and no lower than at the last call.
  template <class Found> DEVICE void find(const Params& p, int index, Found found) {
    while (true) {
      const RequestTiles mine(p, request_);
      const int begin = mine.count_cheaper_than(costs_.begin), in_band = mine.count_cheaper_than(costs_.end) - begin;
      const int in_pass = in_band * heads_.size(), through = first_index_ + prefix_sum(in_pass);
      const int after_these = uniform_from(through, WARP - 1);
      if (index < after_these) {
        if (const u32 rank = index - (through - in_pass); rank < u32(in_pass)) {
          const int first_token = mine.first_token(begin + in_band - 1 - rank % in_band);
          found(describe_tile(p, request_, first_request_ + lane(), heads_.begin + rank / in_band, first_token));
        }
        return __syncwarp();
      }
      first_index_ = after_these;
      max_cost_left_ = max(max_cost_left_, warp_max(begin ? mine.cost(begin - 1) : 0));
      first_request_ += WARP;
      if (first_request_ >= p.batch) start_next_band(p);
      request_ = Request::read(p, first_request_ + lane());
    }
  }

 private:
  DEVICE void start_next_band(const Params& p) {
    if (costs_.end == MAX_INT) heads_ = {heads_.end, p.head_packs};
    costs_ = {max(max_cost_left_ + 1 - max(max_cost_left_ / 8, BLOCK_KEYS), 0), max_cost_left_ + 1};
    first_request_ = max_cost_left_ = 0;
  }

  Range heads_, costs_ = {0, MAX_INT};       // of this pass
  int max_cost_left_ = 0;                    // the highest cost seen that is left for later passes
  int first_request_ = 0, first_index_ = 0;  // how far the search has come: this request's first tile has this index
  Request request_;                          // this lane's, counted from there
};
