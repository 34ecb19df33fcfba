// Once the tiles have run out, the consumers of all thread blocks merge the pieces together.
#pragma once
#include "common/epilogue.cuh"
#include "ptx/atomics.cuh"
#include "sm90/prefill/partial_tile.cuh"

// This cannot hang, however few thread blocks run at a time. Ours has found the queue empty, so each piece has been
// claimed by one that is running, and that counts it in before it waits.
DEVICE void wait_for_pieces(const Params& p, const Cuts& cuts, bool speaks) {
  const auto gather_consumers = [] { wait_at_numbered(1 + 2 * CONSUMERS, CONSUMERS * WARPGROUP); };
  u32* const counter = p.counters + 1 + gridDim.x;  // those before it are the scheduler's and the decode kernel's
  gather_consumers();
  if (speaks) {
    count_in(counter, cuts.made_here);
    wait_for_count(counter, cuts.places);
    count_out(counter, cuts.places + gridDim.x);
  }
  __syncwarp();
  gather_consumers();
}

// A thread has this many loads in flight: eight slices of two pieces, four of four, and so on. One piece of code serves
// all those shapes, since each of its own would add a tenth to the time of compiling.
constexpr int LOADS = 16;

// One thread's part of a row: `slices` slices, 16 columns apart. The order is fixed, so the bits never depend on
// timing.
DEVICE void merge_row(const Params& p, const Place* places, int pieces, int row, int first_slice, int log2_slices) {
  const Tile tile = places->tile;
  const int slices = 1 << log2_slices;
  __builtin_assume(pieces > 0);  // or all the totals would hold their registers during the loads
  PartialSlice totals[LOADS / 2];
  ROLLED for (int first = 0; first < pieces; first += LOADS) {  // more than once only for a single slice
    const PartialSlice earlier = totals[0];
    PartialSlice parts[LOADS];
    float base = earlier.base;
    UNROLL for (int i = 0; i < LOADS; i++) {
      const int piece = first + (i >> log2_slices), slice = first_slice + 4 * (i & slices - 1);
      parts[i] = places[min(piece, pieces - 1)].read(row, min(slice, OUTPUT_COLUMNS / 4 - 1));
      if (piece >= pieces) parts[i].base = minus_infinity();  // a branch around `add` would delay the load
      base = fmaxf(base, parts[i].base);
    }
    UNROLL for (PartialSlice& total : totals) total = {{}, base, 0};
    UNROLL for (int i = 0; i < LOADS; i++) totals[i % (LOADS / 2)].add(parts[i]);
    UNROLL for (int half = LOADS / 4; half > 0; half /= 2) {
      if (slices <= half) UNROLL for (int i = 0; i < half; i++) totals[i].add(totals[i + half]);
    }
    totals[0].add(earlier);
  }
  const int token = tile.first_token + row / PACKED_HEADS, head = tile.head + row % PACKED_HEADS;
  if (token < 0 || token >= tile.request.q_length) return;
  const RowResult result(p, {tile.request_index, token, tile.request.q_start + token, head, tile.kv_head});
  UNROLL for (int i = 0; i < LOADS / 2; i++) {
    const int slice = first_slice + 4 * i;
    if (i < slices && slice < HEAD_DIM_V / 4) result.store(p, slice, {totals[i].output, totals[0].base, totals[0].sum});
  }
}

// Each place has a thread block, and those of one tile take its rows in turn, eight to a warp. So each reads as much as
// one piece wrote, however many pieces there are. `thread` counts among the consumers.
DEVICE void merge_pieces(const Params& p, const Cuts& cuts, u32 thread) {
  constexpr int WARPS = CONSUMERS * WARPGROUP / WARP, OCTETS = TILE_ROWS / 8;
  const u32 places = uniform(cuts.places), pieces = uniform(cuts.pieces);
  if (places == 0) return;
  const int log2_slices = (pieces <= LOADS / 2) + (pieces <= LOADS / 4) + (pieces <= LOADS / 8);
  const u32 tasks = OCTETS * ((OUTPUT_COLUMNS / 16 - 1 >> log2_slices) + 1);
  wait_for_pieces(p, cuts, thread == 0);
  ROLLED for (u32 place = blockIdx.x; place < places; place += gridDim.x) {
    const u32 piece = place % pieces;
    ROLLED for (u32 task = thread / WARP * pieces + piece; task < tasks; task += WARPS * pieces) {
      const int row = task % OCTETS * 8 + lane() / 4, first_slice = (task / OCTETS * 4 << log2_slices) + lane() % 4;
      merge_row(p, &place_of(p, place - piece), pieces, row, first_slice, log2_slices);
    }
  }
}
