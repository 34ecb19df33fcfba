// The stream-K partition of all requests' keys among CTAs. The grid's second axis counts work ranges.
//
// Picture every request's blocks of keys in one line, with `overhead_blocks` on either side of each request for what
// starting and ending it costs. The line is divided into equal work ranges, whatever the lengths. A request that
// crosses the end of a range is worked on in several splits.
#pragma once
#include "common/index_lists.cuh"
#include "common/request.cuh"
#include "ptx/warp.cuh"

// In a mixed batch, longer queries are the prefill kernel's.
DEVICE bool is_served(const Params& p, const Request& request) {
  return request.q_length > 0 && request.q_length <= p.decode_tokens;
}

// The part of one request that lies in one work range.
struct Split {
  Request request;
  int request_index;
  Range keys;
  Range ranges;  // all the work ranges that hold a split of this request
  Range rows;    // of each KV head's queries

  DEVICE static Split whole(const Params& p, int index) {
    const Request request = INDICES ? Request{0, index < p.batch, 0, listed_keys(p, min(index, p.batch - 1))}
                                    : Request::read_at_once(p, index);
    const Range rows{0, min(request.q_length * p.group_size, p.expected_rows)};
    Range keys = request.keys_seen_by_any(p, {0, request.q_length});
    if constexpr (QV) keys.begin &= -BLOCK_KEYS;  // MLA also serves num_splits=1, whose bits depend on the blocks
    return {request, index, keys, {0, 1}, rows};
  }

  DEVICE bool is_partial() const { return ranges.size() > 1; }

  // A request with no keys keeps a block, to have its zeros written.
  DEVICE int blocks() const { return max(ceil_div(keys.size(), BLOCK_KEYS), 1); }
};

// The grid and scratch are sized by max_seqlen_q, which a request may exceed. The CTAs that hold its splits then take
// its extra rows round-robin, each with all the keys.
class ExtraRows {
 public:
  // To be called for every split.
  DEVICE void follow(const Params& p, const Split& split) {
    if (split.rows.begin != 0) return;
    const int at_once = p.tiles_per_head * TILE_ROWS;
    request_index_ = split.request_index;
    rows_ = {uniform(p.expected_rows + (blockIdx.y - split.ranges.begin) * at_once),
             uniform(split.request.q_length * p.group_size)};
    stride_ = uniform(split.ranges.size() * at_once);
  }

  DEVICE bool next(const Params& p, Split& split) {
    if (__builtin_expect(rows_.begin >= rows_.end, 1)) return false;
    split = Split::whole(p, request_index_);
    split.rows = rows_;
    rows_.begin += stride_;
    return true;
  }

 private:
  int request_index_, stride_;
  Range rows_ = {0, 0};  // that are left
};

// Whole warps use this together, and come to the same splits.
class WorkRange {
 public:
  DEVICE explicit WorkRange(const Params& p) : p_(p), end_index_(p.batch) {}

  // Finds where this CTA's range begins, and says whether half of the ranges are empty. The first WARPS warps call it,
  // and `sync` is their barrier.
  template <int WARPS, class Sync> DEVICE bool partition(int (&scratch)[WARPS][WARP], Sync sync) {
    const int per_thread = ceil_div(p_.batch, WARPS * WARP);
    int mine = 0;
    ROLLED for (int i = 0; i < per_thread; i++) {
      mine += cost_of(blocks_of(Split::whole(p_, threadIdx.x * per_thread + i)));
    }
    scratch[threadIdx.x / WARP][lane()] = prefix_sum(mine);
    sync();

    const int warp_end = prefix_sum<WARPS>(lane() < WARPS ? scratch[lane()][WARP - 1] : 0);
    const int total = shuffle(warp_end, WARPS - 1);
    length_ = max(length_for(total), p_.min_range_blocks);
    begin_ = blockIdx.y * length_;
    const int warps = pass_over(lane() < WARPS - 1 ? warp_end : MAX_INT);
    index_ = (warps * WARP + pass_over(start_ + scratch[warps][lane()])) * per_thread;
    return 2 * total <= length_ * gridDim.y;
  }

  // In place of `partition`: the range is this one request.
  DEVICE void take_whole(int index) { index_ = index, begin_ = 0, length_ = MAX_INT / 2, end_index_ = index + 1; }

  // Or every so many requests, each whole.
  DEVICE void take_every(int first, int step) { index_ = first, begin_ = 0, length_ = MAX_INT / 2, step_ = step; }

  DEVICE bool next(Split& split) {
    while (index_ < end_index_ && start_ < begin_ + length_) {
      split = Split::whole(p_, index_);
      index_ += step_;
      const int blocks = uniform(blocks_of(split)), first = start_ + p_.overhead_blocks, from = begin_ - first;
      start_ += cost_of(blocks);
      if (blocks == 0 || from >= blocks || from + length_ <= 0) continue;

      const Range keys = split.keys;
      split.keys = {uniform(keys.begin + max(from, 0) * BLOCK_KEYS),
                    uniform(min(keys.begin + min(from + length_, blocks) * BLOCK_KEYS, keys.end))};
      split.ranges = {int(u32(first) / length_), int(u32(first + blocks - 1) / length_ + 1)};
      return true;
    }
    return false;
  }

 private:
  // For a few idle SMs, requests of one length are split in fewer places, or in none. Others seldom divide the line.
  DEVICE int length_for(int total) const {
    const int each = Divisor{u64(p_.by_batch)}.quotient(total);
    const int even = Divisor{u64(p_.by_even_splits)}.quotient(each * p_.even_requests - 1) + 1;
    const int shortest = Divisor{u64(p_.by_ranges)}.quotient(total + gridDim.y - 1);
    return p_.even_requests && each && each * p_.batch == total ? even : shortest;
  }

  DEVICE int blocks_of(const Split& whole) const { return is_served(p_, whole.request) ? whole.blocks() : 0; }
  DEVICE int cost_of(int blocks) const { return blocks ? blocks + 2 * p_.overhead_blocks : 0; }

  // Each lane gives the end of a part of the line. Goes past those that end before this range, and counts them.
  DEVICE int pass_over(int end) {
    start_ = warp_max(end <= begin_ ? end : start_);
    return __popc(__ballot_sync(ALL_LANES, end <= begin_));
  }

  const Params& p_;
  int index_, start_ = 0;  // the next request, and where it starts in the line
  int end_index_, step_ = 1;
  int begin_, length_;  // of this range, in blocks
};
