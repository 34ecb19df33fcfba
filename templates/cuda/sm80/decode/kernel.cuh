// Attention for a few queries a request, where reading the cache is all that takes time. See docs/design/decode.md.
//
// It is built with STREAM_K or with CTAs for each request, because a short request's time is mostly that of the
// instructions around the arithmetic. Within a split, no warp waits for another.
#pragma once
#include "sm80/decode/mailboxes.cuh"
#include "sm80/decode/mainloop.cuh"

// Fewer blocks than these take a CTA less time than merging one more split of so many rows takes.
DEVICE int min_split_blocks(int rows) { return rows > 8 ? 32 : 16; }

// One warp takes the block `first_block` of a split, and one in `every` from there on.
DEVICE void attend(const Params& p, WarpMemory& memory, const Split& split, int local_tile, int first_block,
                   int every) {
  const QTile tile = tile_of_cta(p, split, local_tile);
  const int rows = uniform(tile.rows), first_key = split.keys.begin + first_block * BLOCK_KEYS;
  const int stride = every * BLOCK_KEYS;
  // A row's arithmetic is the same in either width.
  if (TILE_ROWS > 8 && rows > 8) {
    WarpAttention<TILE_ROWS / 8>(p, split, tile).run(memory, first_key, stride);
  } else if (rows > 0) {
    WarpAttention<1>(p, split, tile).run(memory, first_key, stride);
  }
}

// A lone request needs no partition, nor does one with CTAs of its own. Their warps take its blocks round-robin.
DEVICE bool find_own_split(const Params& p, Split& split) {
  split = Split::whole(p, STREAM_K ? 0 : blockIdx.z);
  split.ranges.end = STREAM_K ? min(ceil_div(split.blocks(), min_split_blocks(p.scratch_rows)), gridDim.y) : gridDim.y;
  if constexpr (STREAM_K) return is_served(p, split.request) && blockIdx.y < split.ranges.end;
  if (!is_served(p, split.request)) split.rows.end = split.request.q_length = 0;  // its tickets must still be drawn
  return true;
}

// The lengths say where a warp's first keys lie, but a guess brings their pages' numbers into L1 a round trip sooner.
DEVICE int prefetch_pages(const Params& p, int warp) {
  const int slot = ((lane() * WARPS + warp) * gridDim.y + blockIdx.y) * BLOCK_KEYS;
  return page_of(p, blockIdx.z, slot, lane() <= STAGES && slot < p.k_rows && !p.cache_batch_idx);
}

// With STREAM_K the grid is (Q tiles / tiles per CTA, work ranges), and otherwise (Q tiles, splits, requests).
extern "C" __global__ __launch_bounds__(THREADS, 1) void decode(const __grid_constant__ Params p) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  const int warp = uniform(threadIdx.x / WARP);
  const int local_tile = warp & tiles_per_cta(p) - 1, warp_in_tile = warp >> log2_tiles_per_cta(p);
  const int warps_per_tile = WARPS >> log2_tiles_per_cta(p);
  const bool partitions = STREAM_K && p.batch > 1, mails = !STREAM_K && gridDim.y > 1;
  fetch_parameters(p);
  Mailboxes mailboxes(p);
  pdl_wait();
  if (p.starts_dependents) pdl_launch_dependents();

  WorkRange range(p);
  if (partitions) range.partition(shared.partition, [] { __syncthreads(); });
  const int guessed_page = partitions || WIDE_HEADS ? 0 : prefetch_pages(p, warp);
  if (mails && warp == WARPS - 1) mailboxes.open();
  ExtraRows extra_rows;
  Split split;
  ROLLED for (bool own = !partitions;
              own ? find_own_split(p, split) : extra_rows.next(p, split) || (partitions && range.next(split));
              own = false) {
    if (own) shared.unread[threadIdx.x] = guessed_page;  // or ptxas would drop its load
    const int ctas = own ? split.ranges.end : 1, cta = own ? blockIdx.y : 0;
    // A lone request may turn out short. Warps with no keys would then only take turns from the others.
    const bool is_short = WARPS > MAIL_WARPS && mails && own && uniform(split.blocks()) <= MAIL_WARPS * ctas;
    if (!is_short || warp < MAIL_WARPS) {
      attend(p, shared.warps[warp], split, local_tile, warp_in_tile * ctas + cta, warps_per_tile * ctas);
    }
    if (mails && own) mailboxes.merge(shared, split, is_short ? MAIL_WARPS : WARPS);
    else merge_in_scratch(p, shared, split);
    extra_rows.follow(p, split);
  }
}
