// Writes the list of tiles, in the order in which the backward kernel claims them.
//
// Requests go longest first. Those with equally many tiles form a class, whose units (a request's part of the heads)
// are taken in sections. A section goes through the keys from first to last, and at each tile through its units.
// Sections are small, so that the tiles that run at one time share their queries in L2. But the last is large enough to
// keep all SMs busy for as long as its longest tile takes.
//
// A tile always comes after the one with the keys before it. The sums of dQ rely on that: see writer.cuh.
#pragma once
#include "sm90/backward/scratch.cuh"

DEVICE int tiles_of(const Request& request) { return ceil_div(request.k_length, TILE_KEYS); }

// Where one request stands among all.
struct Standing {
  int longer_tiles = 0, all_tiles = 0;  // for one part of the heads
  int rank = 0, equals = 0;             // in its class, and the size of that
  float shorter_work = 0;               // as the square of the tiles

  DEVICE Standing(const Params& p, int request, int tiles) {
    if (!p.cu_seqlens_k && !p.seqused_k && !p.cache_leftpad) {
      all_tiles = p.batch * tiles, rank = request, equals = p.batch;
      return;
    }
    for (int other = lane(); other < p.batch; other += WARP) {
      const int theirs = tiles_of(Request::read(p, other));
      all_tiles += theirs;
      if (theirs > tiles) longer_tiles += theirs;
      else if (theirs < tiles) shorter_work += float(theirs) * theirs;
      else equals++, rank += other < request;
    }
    longer_tiles = warp_sum(longer_tiles), all_tiles = warp_sum(all_tiles);
    rank = warp_sum(rank), equals = warp_sum(equals);
    shorter_work = lanes_sum<1, WARP>(shorter_work);
  }
};

// A whole warp lists one request's tiles.
DEVICE void list_tiles(const Params& p, int request_index) {
  const Scratch scratch{p};
  const Request request = Request::read(p, request_index);
  const int tiles = tiles_of(request);
  const Standing standing(p, request_index, tiles);
  if (request_index == 0 && lane() == 0) scratch.list() = {0, u32(standing.all_tiles * p.parts)};
  if (tiles == 0) return;

  const int units = standing.equals * p.parts, section_units = ceil_div(p.section_tiles, tiles);
  const float lacking = (p.last_section_tiles - standing.shorter_work * p.parts / tiles) / tiles;
  const int last_section = units - clamp(int(fmaxf(lacking + 1, 0)), 0, units);
  for (int i = lane(); i < tiles * p.parts; i += WARP) {
    const int index = i / p.parts, part = i % p.parts, unit = standing.rank * p.parts + part;
    Range section{last_section, units};
    if (unit < last_section) {
      section.begin = unit / section_units * section_units;
      section.end = min(section.begin + section_units, last_section);
    }
    const int in_section = index * section.size() + unit - section.begin;
    scratch.list().tiles()[standing.longer_tiles * p.parts + section.begin * tiles + in_section] = {
        request,
        request_index,
        index,
        part * p.tile_heads / p.group_size,
        part,
        blocks_that_see(p, request, {index * TILE_KEYS, (index + 1) * TILE_KEYS}),
        blocks_that_see(p, request, {max(index - 1, 0) * TILE_KEYS, index * TILE_KEYS}).end,
        scratch.query_blocks().first(request_index)};
  }
}
