// Where the pieces that common/stream_k.cuh makes leave their rows.
#pragma once
#include "common/q_tile.cuh"

// A share has at most two pieces that are not whole requests: one that began in an earlier share, and
// one that begins here.
DEVICE PartialRow& partial_row(const Params& p, Range shares, int share, int unit, int row) {
  const int place = 2 * share + (share == shares.begin);
  return static_cast<PartialRow*>(p.partials)[(place * p.units + unit) * p.scratch_rows + row];
}

template <int AT_ONCE> DEVICE PartialSlice merged_pieces(const Params& p, Range shares, int unit, int row, int slice) {
  const PartialSlice first = PartialSlice::of(partial_row(p, shares, shares.begin, unit, row), slice);
  const u32 stride = 2 * p.units * p.scratch_rows * sizeof(PartialRow);
  const PartialRow* const rest = &partial_row(p, shares, shares.begin + 1, unit, row);
  return PartialSlice::merged<AT_ONCE>(rest, stride, shares.end - shares.begin - 1, slice, first);
}

// For a merge in a launch of its own. They follow the partial rows.
template <class P> DEVICE Range* shares_of_requests(const P& p) {
  return reinterpret_cast<Range*>(static_cast<char*>(p.partials) + p.partial_bytes);
}
