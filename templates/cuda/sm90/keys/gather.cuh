// Fills a stage by cp.async. Each warp of the CTA's first warpgroup gathers 16 rows. `Block` is the kernel's own.
#pragma once
#include "common/paged_kv.cuh"
#include "sm90/warpgroups.cuh"

struct RowGather {
  static constexpr int ROWS = WARP / 2;

  DEVICE static int first_row() { return threadIdx.x / WARP * ROWS; }
  DEVICE static int row() { return first_row() + lane() % ROWS; }

  // Half of the lanes find the rows' RoPE parts, and half their NoPE parts.
  DEVICE static bool finds_rope() { return lane() < ROWS; }

  // Copies BYTES of each row to the subtiles from FIRST on. The addresses are in the 16 lanes from `first_lane` on.
  template <bool READ_ONCE, int BYTES, int FIRST = 0, class Tile, class Rows>
  DEVICE static void copy(Tile& to, const char* address, int first_lane, Rows existing) {
    auto& part =
        reinterpret_cast<SmemTile<WGMMA_ROWS, BYTES>*>(reinterpret_cast<char*>(&to) + FIRST * to.SUBTILE_BYTES)[0];
    gather_rows<ROWS, READ_ONCE>(part, first_row(), &address, first_lane, existing);
  }

  // Both parts of rows of TYPE. fp8 lands in the first half of each row, for upcast.cuh.
  template <bool READ_ONCE, Type TYPE, int COLUMNS = NOPE_DIM, class Rows>
  DEVICE static void into(Block& to, const char* address, Rows existing) {
    if constexpr (ROPE_DIM > 0) copy<READ_ONCE, larger(ROPE_DIM, 8) * bytes_of(TYPE)>(to.rope, address, 0, existing);
    copy<READ_ONCE, COLUMNS * bytes_of(TYPE)>(to.nope, address, ROWS, existing);
  }
};
