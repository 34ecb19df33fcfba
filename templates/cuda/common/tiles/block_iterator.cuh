// The blocks of keys that a tile visits, in order. Each warp that needs them iterates for itself, with all its lanes.
#pragma once
#include "common/hooks.cuh"
#include "common/tiles/tile.cuh"

// Every block from the tile's first key on.
template <class AnyParams, bool SPARSE = BLOCK_MASK> class BlockIterator {
 public:
  DEVICE BlockIterator(const AnyParams& p, const Tile& tile, int first_key)
      : key_(first_key), mask_start_(MASK_MOD ? uniform(mask_start(p, tile.request_index)) : 0) {}

  DEVICE int key() const { return key_; }
  DEVICE bool needs_mask_hook() const { return key_ + BLOCK_KEYS > mask_start_; }
  DEVICE void next() { key_ += BLOCK_KEYS; }

 private:
  int key_;
  const int mask_start_;
};

// Only those in which the block mask shows a visible pair. The lanes scan a segment of 32 blocks at a time.
template <class AnyParams> class BlockIterator<AnyParams, true> {
 public:
  DEVICE BlockIterator(const AnyParams& p, const Tile& tile, int first_key)
      : p_(p), tile_(tile), segment_(first_key - SEGMENT_KEYS) {
    seek();
  }

  // Past the last block, this is the end of the tile's keys.
  DEVICE int key() const { return key_; }
  DEVICE bool needs_mask_hook() const { return partial_ & nonempty_ & -nonempty_; }

  DEVICE void next() {
    nonempty_ &= nonempty_ - 1;
    seek();
  }

  // Exhausts the iterator.
  DEVICE int count() {
    int blocks = 0;
    ROLLED for (; nonempty_; nonempty_ = 0, seek()) blocks += __popc(nonempty_);
    return blocks;
  }

 private:
  static constexpr int SEGMENT_KEYS = WARP * BLOCK_KEYS, SOME_VISIBLE = 1, SOME_HIDDEN = 2;

  DEVICE void seek() {
    const int end = uniform(tile_.keys.end);
    ROLLED while (!nonempty_ && segment_ + SEGMENT_KEYS < end) {
      segment_ += SEGMENT_KEYS;
      const int first = segment_ + lane() * BLOCK_KEYS;
      const int state = first < end ? state_of(first, min(first + BLOCK_KEYS, end) - 1) : 0;
      nonempty_ = __ballot_sync(ALL_LANES, state & SOME_VISIBLE);
      partial_ = __ballot_sync(ALL_LANES, state & SOME_HIDDEN);
    }
    key_ = nonempty_ ? segment_ + (__ffs(nonempty_) - 1) * BLOCK_KEYS : end;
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

  const AnyParams& p_;
  const Tile& tile_;
  int segment_, key_;               // the first keys of the segment and of the current block
  u32 nonempty_ = 0, partial_ = 0;  // a bit for each block of the segment; `next` clears those of `nonempty_`
};
