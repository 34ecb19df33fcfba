// Deals the keys of all requests among thread blocks. The grid's second axis counts shares.
//
// With `p.balances`, picture every request's steps (STEP_KEYS keys each) in one line, with a gap around each request
// for what starting and ending it costs. The line is cut into equal shares, whatever the lengths. A request that a cut
// goes through is worked on in pieces.
//
// Otherwise the grid's third axis counts requests, and each has a line of its own. That spares the survey of the batch,
// and makes a request's arithmetic independent of its neighbours.
#pragma once
#include "attention/request.cuh"
#include "ptx/warp.cuh"

// The part of one request that lies in one share.
struct Piece {
  Request request;
  int request_index;
  Range keys;
  Range shares;  // all those that hold a piece of this request
};

// All threads of a thread block use this together, and come to the same pieces.
class Share {
 public:
  // `scratch` has a word for each warp.
  DEVICE Share(const Params& p, int* scratch)
      : p_(p), index_(blockIdx.z), end_index_(p.balances ? p.batch : index_ + 1) {
    if (!p.balances) return;
    quota_ = max(equal_part(line_length(scratch)), p.least_quota);
    begin_ = blockIdx.y * quota_;
    seek();
  }

  DEVICE bool next(Piece& piece) {
    while (index_ < end_index_ && start_ < begin_ + quota_) {
      piece.request_index = index_++;
      piece.request = Request::read(p_, piece.request_index);
      const int steps = uniform(steps_of(piece.request)), first = start_ + p_.half_gap;
      start_ += span_of(steps);
      if (steps == 0 || (p_.balances && (first + steps <= begin_ || first >= begin_ + quota_))) continue;

      const int quota = p_.balances ? quota_ : equal_part(steps),
                from = p_.balances ? begin_ - first : blockIdx.y * quota;
      const Range keys = keys_of(piece.request);
      piece.keys = {uniform(keys.begin + max(from, 0) * STEP_KEYS),
                    uniform(min(keys.begin + min(from + quota, steps) * STEP_KEYS, keys.end))};
      piece.shares = {0, int(gridDim.y)};
      if (p_.balances) piece.shares = {int(u32(first) / quota), int(u32(first + steps - 1) / quota + 1)};
      return true;
    }
    return false;
  }

 private:
  DEVICE int equal_part(int steps) const { return Divisor{u64(p_.by_shares)}.quotient(steps + gridDim.y - 1); }
  DEVICE Range keys_of(const Request& request) const { return request.keys_seen_by_any(p_, {0, request.q_length}); }

  // Longer queries are the prefill kernel's. A request with no keys keeps a step, to have its zeros written.
  DEVICE int steps_of(const Request& request) const {
    const Range keys = keys_of(request);
    const int steps = max(ceil_div(keys.end - keys.begin, STEP_KEYS), 1);
    return request.q_length > 0 && request.q_length <= p_.decode_tokens ? steps : 0;
  }

  DEVICE int span_of(int steps) const { return steps ? steps + 2 * p_.half_gap : 0; }
  DEVICE int span_at(int index) const { return span_of(steps_of(Request::read(p_, index))); }

  DEVICE int line_length(int* scratch) const {
    int length = 0;
    ROLLED for (int first = 0; first < p_.batch; first += blockDim.x) length += span_at(first + threadIdx.x);
    length = warp_sum(length);
    if (lane() == 0) scratch[threadIdx.x / WARP] = length;
    __syncthreads();
    return warp_sum(lane() < blockDim.x / WARP ? scratch[lane()] : 0);
  }

  // Passes over the requests that end before this share begins, 32 at a time.
  DEVICE void seek() {
    for (int passed = WARP; passed == WARP && index_ < end_index_; index_ += passed) {
      const int span = span_at(index_ + lane());
      const bool before = start_ + running_sum(span) <= begin_;
      passed = __popc(__ballot_sync(ALL_LANES, before));
      start_ += warp_sum(before ? span : 0);
    }
  }

  const Params& p_;
  int index_, start_ = 0;  // the next request, and its place in the line
  const int end_index_;
  int begin_ = 0, quota_ = 1;  // this share's place in the line
};
