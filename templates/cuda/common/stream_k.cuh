// Deals the keys of all requests among thread blocks. The grid's second axis counts shares.
//
// Picture every request's steps (STEP_KEYS keys each) in one line, with a gap around each request for what starting and
// ending it costs. The line is cut into equal shares, whatever the lengths. A request that a cut goes through is worked
// on in pieces.
#pragma once
#include "common/request.cuh"
#include "ptx/warp.cuh"

// The first read of each 64 bytes of the parameters misses a cache. This has them all miss at once, and before the
// predecessor ends. The batch is never negative, but the compiler cannot know.
DEVICE void fetch_parameters(const Params& p) {
  u32 sum = 0;
  UNROLL for (int i = 0; i < sizeof(Params) / 4; i += 16) sum += reinterpret_cast<const u32*>(&p)[i];
  if (sum & p.batch >> 31) asm volatile("trap;");
}

// In a mixed batch, longer queries are the prefill kernel's.
DEVICE bool is_served(const Params& p, const Request& request) {
  return request.q_length > 0 && request.q_length <= p.decode_tokens;
}

// The part of one request that lies in one share.
struct Piece {
  Request request;
  int request_index;
  Range keys;
  Range shares;  // all those that hold a piece of this request
  Range rows;    // of each KV head's

  DEVICE static Piece whole(const Params& p, int index) {
    const Request request = Request::read_at_once(p, index);
    const Range rows{0, min(request.q_length * p.group_size, p.expected_rows)};
    return {request, index, request.keys_seen_by_any(p, {0, request.q_length}), {0, 1}, rows};
  }

  // A request with no keys keeps a step, to have its zeros written.
  DEVICE int steps() const { return max(ceil_div(keys.end - keys.begin, STEP_KEYS), 1); }
};

// The grid and scratch are sized by max_seqlen_q, which a request may exceed. The thread blocks that hold its pieces
// then take its further rows in turn, each with all the keys.
class ExtraRows {
 public:
  // To be shown every piece.
  DEVICE void follow(const Params& p, const Piece& piece) {
    if (piece.rows.begin != 0) return;
    const int at_once = p.units_a_head * UNIT_ROWS;
    request_index_ = piece.request_index;
    rows_ = {uniform(p.expected_rows + (blockIdx.y - piece.shares.begin) * at_once),
             uniform(piece.request.q_length * p.group_size)};
    stride_ = uniform((piece.shares.end - piece.shares.begin) * at_once);
  }

  DEVICE bool next(const Params& p, Piece& piece) {
    if (__builtin_expect(rows_.begin >= rows_.end, 1)) return false;
    piece = Piece::whole(p, request_index_);
    piece.rows = rows_;
    rows_.begin += stride_;
    return true;
  }

 private:
  int request_index_, stride_;
  Range rows_ = {0, 0};  // that are left
};

// Whole warps use this together, and come to the same pieces.
class Share {
 public:
  DEVICE explicit Share(const Params& p) : p_(p), end_index_(p.batch) {}

  // Finds where the share begins. The first WARPS warps call it, and `meet` at a barrier.
  template <int WARPS, class Meet> DEVICE void survey(int (&scratch)[WARPS][WARP], Meet meet) {
    const int each = ceil_div(p_.batch, WARPS * WARP);  // requests for a thread
    int mine = 0;
    ROLLED for (int i = 0; i < each; i++) mine += span_of(steps_of(Piece::whole(p_, threadIdx.x * each + i)));
    scratch[threadIdx.x / WARP][lane()] = running_sum(mine);
    meet();

    const int warp_end = running_sum<WARPS>(lane() < WARPS ? scratch[lane()][WARP - 1] : 0);
    const int length = from_lane(warp_end, WARPS - 1);
    quota_ = max(Divisor{u64(p_.by_shares)}.quotient(length + gridDim.y - 1), p_.least_quota);
    begin_ = blockIdx.y * quota_;
    const int warps = pass_over(lane() < WARPS - 1 ? warp_end : INT_LARGEST);
    index_ = (warps * WARP + pass_over(start_ + scratch[warps][lane()])) * each;
  }

  // In place of the survey: the share is this one request.
  DEVICE void take_whole(int index) { index_ = index, begin_ = 0, quota_ = INT_LARGEST / 2, end_index_ = index + 1; }

  DEVICE bool next(Piece& piece) {
    while (index_ < end_index_ && start_ < begin_ + quota_) {
      piece = Piece::whole(p_, index_++);
      const int steps = uniform(steps_of(piece)), first = start_ + p_.half_gap, from = begin_ - first;
      start_ += span_of(steps);
      if (steps == 0 || from >= steps || from + quota_ <= 0) continue;

      const Range keys = piece.keys;
      piece.keys = {uniform(keys.begin + max(from, 0) * STEP_KEYS),
                    uniform(min(keys.begin + min(from + quota_, steps) * STEP_KEYS, keys.end))};
      piece.shares = {int(u32(first) / quota_), int(u32(first + steps - 1) / quota_ + 1)};
      return true;
    }
    return false;
  }

 private:
  DEVICE int steps_of(const Piece& whole) const { return is_served(p_, whole.request) ? whole.steps() : 0; }
  DEVICE int span_of(int steps) const { return steps ? steps + 2 * p_.half_gap : 0; }

  // Each lane gives the end of a stretch of the line. Goes past those that end before this share, and counts them.
  DEVICE int pass_over(int end) {
    start_ = warp_max(end <= begin_ ? end : start_);
    return __popc(__ballot_sync(ALL_LANES, end <= begin_));
  }

  const Params& p_;
  int index_, start_ = 0;  // the next request, and its place in the line
  int end_index_;
  int begin_, quota_;  // this share's place in the line
};
