// Walks a request's slots through its row of the page table.
//
// While a wgmma runs, a lane's multiplication to 64 bits stalls every warp of its warp scheduler for some 25 cycles,
// the softmax's among them. So a producer divides once a tile, and from there on only adds.
#pragma once
#include "common/paged_kv.cuh"

// Of a slot that is not loaded. TMA gives zeros for it, as for anything outside a tensor.
constexpr int NO_PAGE = -1;

class PageCursor {
 public:
  PageCursor() = default;
  DEVICE PageCursor(const Params& p, int cache_row, int slot)
      : entry_(entry_of(p, cache_row, slot)), row_(row_in_page(p, slot)) {}

  DEVICE int row() const { return ONE_SLOT_PAGES ? 0 : row_; }

  // Reads the table only if the slot is `used`.
  DEVICE int page(bool used, int otherwise = NO_PAGE) const { return load_if(used, entry_, otherwise); }

  template <int SLOTS> DEVICE PageCursor after(const Params& p) const {
    PageCursor next = *this;
    if constexpr (ONE_SLOT_PAGES) {
      next.entry_ += SLOTS;
    } else {
      u32 bytes = Divisor{u64(p.by_page_size)}.quotient(SLOTS) * sizeof(int);
      next.row_ += row_in_page(p, SLOTS);
      if (next.row_ >= p.page_size) next.row_ -= p.page_size, bytes += sizeof(int);
      next.entry_ = reinterpret_cast<const int*>(reinterpret_cast<const char*>(entry_) + bytes);
    }
    return next;
  }

 private:
  const int* entry_;
  int row_;  // in its page
};
