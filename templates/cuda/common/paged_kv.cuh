// Finding keys and values by address, and gathering them row by row.
#pragma once
#include "common/smem_tile.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/warp.cuh"

// Their kernels have no register to spare.
constexpr bool WIDE_HEADS = HEAD_DIM > 256 && !INDICES;

DEVICE const int* entry_of(const Params& p, int cache_row, int slot) {
  return p.page_table + cache_row * p.page_table_stride + Divisor{u64(p.by_page_size)}.quotient(slot);
}

// Without a page table, a row of the cache is one page that is as long as any. The entry of a slot that is not `used`
// is not read.
DEVICE int page_of(const Params& p, int cache_row, int slot, bool used, int otherwise) {
  return load_if(used && p.page_table, entry_of(p, cache_row, slot), otherwise);
}
DEVICE int page_of(const Params& p, int cache_row, int slot, bool used) {
  return page_of(p, cache_row, slot, used, p.page_table ? 0 : cache_row);
}
DEVICE int row_in_page(const Params& p, int slot) {
  return slot - Divisor{u64(p.by_page_size)}.quotient(slot) * p.page_size;
}

// Keys or values. The strides are in bytes.
struct Pool {
  const char* base;
  i64 page_stride, row_stride, head_stride;

  DEVICE const char* row(u32 page, u32 row, u32 head) const {
    return base + page * page_stride + row * row_stride + head * head_stride;
  }
};

DEVICE Pool keys_in(const Params& p, const char* k) { return {k, p.k_batch_stride, p.k_row_stride, p.k_head_stride}; }
DEVICE Pool values_in(const Params& p, const char* v) { return {v, p.v_batch_stride, p.v_row_stride, p.v_head_stride}; }

// Whether the call gave one tensor for both. A prepared call serves any addresses, so only the kernel can tell.
DEVICE bool values_are_keys(const Params& p, const char* k, const char* v) {
  const i64 apart = (k - v) | (p.k_batch_stride ^ p.v_batch_stride) | (p.k_row_stride ^ p.v_row_stride) |
                    (p.k_head_stride ^ p.v_head_stride);
  return HEAD_DIM == HEAD_DIM_V && apart == 0;
}

// Which rows exist: so many from the first on, those whose bits are set, or those whose address is not `no_row`.
struct RowBits {
  u32 bits;
};
struct AddressedRows {};
DEVICE const char* no_row() { return reinterpret_cast<const char*>(-1ll << 32); }

DEVICE bool has_row(int count, int row, int offset, u64) { return row < count - offset; }
DEVICE bool has_row(RowBits rows, int row, int offset, u64) { return rows.bits >> offset & 1 << row; }
DEVICE bool has_row(AddressedRows, int, int, u64 address) { return int(address >> 32) >= 0; }

// A warp fills ROWS rows from `first_row` on, eight lanes to each 128 bytes. It copies the `existing` ones and clears
// the rest. The address of row r is `addresses[r / 32]` in the lane `first_lane + r % 32`.
template <int ROWS, bool READ_ONCE, int ALL_ROWS, int ROW_BYTES, class Rows>
DEVICE void gather_rows(SmemTile<ALL_ROWS, ROW_BYTES>& to, int first_row, const char* const* addresses, int first_lane,
                        Rows existing) {
  const int me = WIDE_HEADS ? fresh_lane() : lane(), my_row = me / 8, my_chunk = me % 8;
  // The XOR comes last. Given a cache hint and a uniform addend, ptxas 13.0 emits a copy that uses
  // registers it never sets.
  const u32 even = to.subtile(0) + (first_row + my_row) * SWIZZLE_BYTES ^ (my_chunk ^ my_row) * 16,
            odd = even ^ 4 * SWIZZLE_BYTES + 64;
  UNROLL for (int row = 0; row < ROWS; row += 4) {
    const u64 address = shuffle(u64(addresses[row / WARP]), first_lane + row % WARP + my_row);
    UNROLL for (int subtile = 0; subtile < to.SUBTILES; subtile++) {
      const int offset = subtile * SWIZZLE_BYTES + my_chunk * 16;
      const bool in_row = (subtile + 1) * SWIZZLE_BYTES <= ROW_BYTES || offset < ROW_BYTES;
      const u32 target = (row % 8 ? odd : even) + row / 8 * 8 * SWIZZLE_BYTES + subtile * to.SUBTILE_BYTES;
      const bool wanted = in_row && has_row(existing, row, my_row, address);
      cp_async_16<READ_ONCE>(target, reinterpret_cast<const char*>(address) + offset, wanted);
    }
  }
}
