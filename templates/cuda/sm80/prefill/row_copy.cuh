// Copies rows from global memory into a tile by cp.async, and upcasts those of fp8 in place.
#pragma once
#include "ptx/cp_async.cuh"
#include "ptx/math.cuh"
#include "sm80/prefill/shared.cuh"

// Every COPIERS threads fill ROWS rows of COLUMNS numbers, which are FROM in global memory and TO in the tile. Eight
// lanes share a row, with 16 bytes each of every 128. They take one in every STEP of those rows.
template <int COPIERS, int ROWS, int COLUMNS, Type FROM, Type TO> class RowCopy {
 public:
  static constexpr int STEP = COPIERS / 8, PASSES = ROWS / STEP;
  static_assert(ROWS % STEP == 0 && PASSES <= 8, "eight lanes find the addresses of all their rows at once");

  DEVICE u32 thread() const { return thread_; }
  DEVICE u32 first_row() const { return (COPIERS < THREADS ? thread_ / COPIERS * ROWS : 0) + thread_ % COPIERS / 8; }

  // The row whose address this thread is to find.
  DEVICE u32 row_to_find() const { return first_row() + min(thread_ % 8, PASSES - 1) * STEP; }

  // Copies the first `count` rows, and clears the others.
  template <class Tile> DEVICE void start(Tile& to, const char* found, int count) const {
    const int mine = count - thread_ % COPIERS / 8;
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
      const char* const from = (PASSES > 1 ? shuffle_among_eight(found, pass) : found) + thread_ % 8 * 16;
      UNROLL for (int line = 0; line < LINES; line++) {
        if (UPCASTS && !is_in_row(line)) continue;
        cp_async_16<false>(target(to, pass, line), from + line * SWIZZLE_BYTES, is_in_row(line) && pass * STEP < mine);
      }
    }
  }

  // Once this thread's copies have landed. A chunk of fp8 has landed on one of the two that it becomes, so no other
  // thread need have come this far.
  template <class Tile> DEVICE void finish(Tile& to) const {
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
      UNROLL for (int line = 0; line < LINES; line++) {
        if (!UPCASTS || !is_in_row(line)) continue;
        const u32 landed = target(to, pass, line);
        const uint4 x = load_chunk(landed);
        const bool is_second = thread_ & 4;
        store_chunk(landed, is_second ? upcast(x.z, x.w) : upcast(x.x, x.y));
        store_chunk(landed ^ 16, is_second ? upcast(x.x, x.y) : upcast(x.z, x.w));
      }
    }
  }

 private:
  static constexpr bool UPCASTS = FROM == Type::e4m3;
  static constexpr int ROW_BYTES = COLUMNS * bytes_of(FROM), LINES = ceil_div(ROW_BYTES, SWIZZLE_BYTES);

  DEVICE bool is_in_row(int line) const {
    return (line + 1) * SWIZZLE_BYTES <= ROW_BYTES || line * SWIZZLE_BYTES + thread_ % 8 * 16 < ROW_BYTES;
  }

  // The last four of the eight lanes take the second of their two chunks, which keeps them off the others' banks.
  template <class Tile> DEVICE u32 target(Tile& to, int pass, int line) const {
    const u32 chunk = thread_ % 8, first = to.chunk(first_row(), UPCASTS ? 2 * chunk + chunk / 4 : chunk);
    return (first ^ pass * STEP % 8 * 16) + pass * STEP * SWIZZLE_BYTES +
           (UPCASTS ? 2 : 1) * line * Tile::SUBTILE_BYTES;
  }

  DEVICE static uint4 upcast(u32 four, u32 more) {
    return {upcast_to<TO>(four, 0), upcast_to<TO>(four, 1), upcast_to<TO>(more, 0), upcast_to<TO>(more, 1)};
  }

  const u32 thread_ = fresh_thread();
};
