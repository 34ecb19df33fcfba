// Deals the keys of all requests evenly among thread blocks, whatever their lengths.
//
// Picture every request's steps (STEP_KEYS keys each) in one line, with a gap around each request for what starting and
// ending it costs. The line is cut into equal shares. A request that a cut goes through is worked on in pieces.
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

DEVICE int this_share() { return blockIdx.y + blockIdx.z * gridDim.y; }

// All threads of a thread block use this together, and come to the same pieces.
class Share {
 public:
  // `scratch` has a word for each warp.
  DEVICE Share(const Params& p, int* scratch) : p_(p) {
    if (!p.splits) {  // a share is then a whole request, whose arithmetic owes nothing to its neighbours
      index_ = this_share();
      end_index_ = min(index_ + 1, p.batch);
      return;
    }
    const int length = line_length(scratch);
    quota_ = max(Divisor{u64(p.by_shares)}.quotient(length + gridDim.y - 1), p.least_quota);
    end_index_ = p.batch;
    begin_ = this_share() * quota_;
    seek();
  }

  DEVICE bool next(Piece& piece) {
    while (index_ < end_index_ && start_ < begin_ + quota_) {
      piece.request_index = index_++;
      piece.request = Request::read(p_, piece.request_index);
      const Range keys = keys_of(piece.request);
      const int steps = steps_of(piece.request), first = start_ + p_.half_gap;
      start_ += span_of(piece.request);
      const Range mine{max(begin_ - first, 0), min(begin_ + quota_ - first, steps)};
      if (mine.begin >= mine.end) continue;
      piece.keys = {keys.begin + mine.begin * STEP_KEYS, min(keys.begin + mine.end * STEP_KEYS, keys.end)};
      piece.shares = {int(u32(first) / quota_), int(u32(first + steps - 1) / quota_ + 1)};
      return true;
    }
    return false;
  }

 private:
  DEVICE Range keys_of(const Request& request) const { return request.keys_seen_by_any(p_, {0, request.q_length}); }

  // Longer queries are the prefill kernel's. A request with no keys keeps a step, to have its zeros written.
  DEVICE int steps_of(const Request& request) const {
    if (request.q_length == 0 || request.q_length > p_.decode_tokens) return 0;
    const Range keys = keys_of(request);
    return max(ceil_div(keys.end - keys.begin, STEP_KEYS), 1);
  }

  DEVICE int span_of(const Request& request) const {
    const int steps = steps_of(request);
    return steps ? steps + 2 * p_.half_gap : 0;
  }

  DEVICE int line_length(int* scratch) const {
    int length = 0;
    for (int index = threadIdx.x; index < p_.batch; index += blockDim.x) length += span_of(Request::read(p_, index));
    length = warp_sum(length);
    if (lane() == 0) scratch[threadIdx.x / WARP] = length;
    __syncthreads();
    return warp_sum(lane() < blockDim.x / WARP ? scratch[lane()] : 0);
  }

  // Passes over the requests that end before this share begins, 32 at a time.
  DEVICE void seek() {
    for (int passed = WARP; passed == WARP && index_ < end_index_; index_ += passed) {
      const int span = span_of(Request::read(p_, index_ + lane()));
      const bool before = start_ + running_sum(span) <= begin_;
      passed = __popc(__ballot_sync(ALL_LANES, before));
      start_ += warp_sum(before ? span : 0);
    }
  }

  const Params& p_;
  int begin_ = 0, quota_ = 1 << 30;  // this share's place in the line
  int index_ = 0, start_ = 0;        // the next request, and its place
  int end_index_;
};
