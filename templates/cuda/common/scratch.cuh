// Where the splits of a stream-K partition leave their partial rows.
#pragma once
#include "common/q_tile.cuh"

// A work range has at most two splits that are not whole requests: one of a request that began in an earlier range, and
// one of a request that begins here.
DEVICE PartialRow& partial_row(const Params& p, Range ranges, int range, int tile, int row) {
  const int index = 2 * range + (range == ranges.begin);
  return static_cast<PartialRow*>(p.partials)[(index * p.q_tiles + tile) * p.scratch_rows + row];
}

// Those of one Q tile of a request, for a reader that visits many. An address then takes three instructions.
class PartialRows {
 public:
  DEVICE PartialRows(const Params& p, Range ranges, int tile)
      : first_(&partial_row(p, ranges, ranges.begin, tile, 0)), half_stride_(p.q_tiles * p.scratch_rows) {}

  DEVICE const PartialRow& at(int split, int row) const {
    return first_[u32(max(2 * split - 1, 0) * half_stride_ + row)];
  }

 private:
  const PartialRow* first_;
  int half_stride_;
};

// For a merge in a launch of its own. They follow the partial rows.
template <class AnyParams> DEVICE Range* ranges_of_requests(const AnyParams& p) {
  return reinterpret_cast<Range*>(static_cast<char*>(p.partials) + p.partial_bytes);
}
