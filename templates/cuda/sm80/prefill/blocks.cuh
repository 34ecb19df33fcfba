// The blocks of keys that a warp goes through, and where its work on them changes.
#pragma once
#include "common/tiles/block_iterator.cuh"

// A block and the two after it, by their first keys.
class Blocks {
 public:
  DEVICE Blocks(const Params& p, const Tile& tile) : ahead_(p, tile, uniform(tile.keys.begin)) {
    advance();
    advance();
  }

  int key, next_key = 0;
  bool needs_mask_hook;

  DEVICE int key_after_next() const { return ahead_.key(); }

  DEVICE void advance() {
    key = BLOCK_MASK ? next_key : ahead_.key() - BLOCK_KEYS, needs_mask_hook = next_needs_mask_hook_;
    next_key = ahead_.key(), next_needs_mask_hook_ = ahead_.needs_mask_hook();
    ahead_.next();
  }

 private:
  BlockIterator<Params> ahead_;
  bool next_needs_mask_hook_ = false;
};

// Each lane keeps one bound, so all of them take one register, and one vote compares a block's first key with them.
class Bounds {
 public:
  enum Which { SEEN, SEEN_END, END, UNMASKED, UNMASKED_END };

  Bounds() = default;

  // Some row sees the keys in `seen`. Those in `unmasked` need neither mask nor bias in any.
  DEVICE Bounds(Range seen, Range unmasked, int end) {
    const int all[] = {min(seen.begin - BLOCK_KEYS + 1, end), min(seen.end, end), end, unmasked.begin,
                       unmasked.end - BLOCK_KEYS + 1};
    mine_ = all[0];
    UNROLL for (int i = 1; i <= UNMASKED_END; i++) mine_ = lane() == i ? all[i] : mine_;
  }

  DEVICE bool is_reached(Which bound, int key) const { return reached(key) >> bound & 1; }
  DEVICE bool is_unmasked(int key) const { return (reached(key) >> UNMASKED & 3) == 1; }

 private:
  DEVICE u32 reached(int key) const { return __ballot_sync(ALL_LANES, key >= mine_); }

  int mine_;
};
