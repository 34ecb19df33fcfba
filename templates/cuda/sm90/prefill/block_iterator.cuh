// The blocks of keys that a tile visits, in order. Each warp that needs them walks for itself, with all its lanes.
#pragma once
#include "common/hooks.cuh"
#include "sm90/prefill/shared.cuh"

// Every block from the tile's first key on.
template <class P, bool SPARSE = BLOCK_MASK> class BlockWalk {
 public:
  DEVICE BlockWalk(const P& p, const Tile& tile, int first_key)
      : key_(first_key), mask_start_(MASK_MOD ? uniform(mask_start(p, tile.request_index)) : 0) {}

  DEVICE int key() const { return key_; }
  DEVICE bool needs_mask_hook() const { return key_ + BLOCK_KEYS > mask_start_; }
  DEVICE void next() { key_ += BLOCK_KEYS; }

 private:
  int key_;
  const int mask_start_;
};

// Only those in which the block mask shows a visible pair. The lanes survey a stretch of 32 blocks at a time.
template <class P> class BlockWalk<P, true> {
 public:
  DEVICE BlockWalk(const P& p, const Tile& tile, int first_key) : p_(p), tile_(tile), stretch_(first_key - STRETCH) {
    seek();
  }

  // Past the last block, this is the end of the tile's keys.
  DEVICE int key() const { return key_; }
  DEVICE bool needs_mask_hook() const { return hiding_ & live_ & -live_; }

  DEVICE void next() {
    live_ &= live_ - 1;
    seek();
  }

  // Uses the walk up.
  DEVICE int count() {
    int blocks = 0;
    ROLLED for (; live_; live_ = 0, seek()) blocks += __popc(live_);
    return blocks;
  }

 private:
  static constexpr int STRETCH = WARP * BLOCK_KEYS, SOME_VISIBLE = 1, SOME_HIDDEN = 2;

  DEVICE void seek() {
    const int end = uniform(tile_.keys.end);
    ROLLED while (!live_ && stretch_ + STRETCH < end) {
      stretch_ += STRETCH;
      const int first = stretch_ + lane() * BLOCK_KEYS;
      const int state = first < end ? state_of(first, min(first + BLOCK_KEYS, end) - 1) : 0;
      live_ = __ballot_sync(ALL_LANES, state & SOME_VISIBLE);
      hiding_ = __ballot_sync(ALL_LANES, state & SOME_HIDDEN);
    }
    key_ = live_ ? stretch_ + (__ffs(live_) - 1) * BLOCK_KEYS : end;
  }

  // Joins the states of all the table's blocks that these keys and the tile's queries touch.
  DEVICE int state_of(int first_key, int last_key) const {
    const int first = tile_.request.position(tile_.first_token),
              last = tile_.request.position(tile_.first_token + TILE_TOKENS - 1);
    if (first < p_.block_first_position || last >= p_.block_end_position || last_key >= p_.block_end_key) {
      return SOME_VISIBLE | SOME_HIDDEN;  // the table says nothing of what lies outside it
    }
    const unsigned char* const table =
        p_.block_states + tile_.request_index * p_.block_batch_stride + tile_.head * p_.block_head_stride;
    int state = p_.block_forced_state;
    ROLLED for (int row = row_of(first); row <= row_of(last); row++) {
      ROLLED for (int column = first_key >> p_.block_key_shift; column <= last_key >> p_.block_key_shift; column++) {
        state |= table[row * p_.block_row_stride + column];
      }
    }
    return state;
  }

  DEVICE int row_of(int position) const { return (position - p_.block_first_position) >> p_.block_row_shift; }

  const P& p_;
  const Tile& tile_;
  int stretch_, key_;          // the first keys of the stretch and of the current block
  u32 live_ = 0, hiding_ = 0;  // a bit for each block of the stretch; those already visited are not live
};
