// Three ways for a warp to bring a block of keys or values into shared memory.
//
// Each finds its rows when it is made, and copies them in `into`, so a page table's latency passes while the warp waits
// for a free stage. Rows past the end arrive as zeros, and their page-table entries are never read.
#pragma once
#include "attention/boxes.cuh"
#include "attention/pages.cuh"

// Where a block comes from. The slots count from the start of the cache's row, or of the page table's.
struct BlockSource {
  int cache_row, kv_head;
  Range slots;
};

// A kernel's parameters `k` and `v` are tensor maps for the first two loaders, and addresses for the third.
DEVICE MappedTensor keys_in(const Params& p, const TensorMap& k) { return {k, p.k_batch_stride, p.k_row_stride}; }
DEVICE MappedTensor values_in(const Params& p, const TensorMap& v) { return {v, p.v_batch_stride, p.v_row_stride}; }

template <Loader KIND, int COLUMNS> class BlockLoader;
template <int COLUMNS> using CachedBlock = Panels<BLOCK_KEYS, COLUMNS * bytes_of(CACHE)>;

template <int COLUMNS> class BlockLoader<Loader::contiguous, COLUMNS> {
 public:
  DEVICE BlockLoader(const Params&, const MappedTensor& cache, const BlockSource& from)
      : box_(cache, from.cache_row, from.kv_head, from.slots) {}

  DEVICE void into(CachedBlock<COLUMNS>& to, Barrier& full) const {
    if (!elected()) return;
    full.arrive_and_expect(to.BYTES);
    box_.load<CACHE, COLUMNS>(to, 0, full);
  }

 private:
  const Box box_;
};

// A lane to each box of BOX_KEYS rows, which lies within one page.
template <int COLUMNS> class BlockLoader<Loader::page_boxes, COLUMNS> {
 public:
  DEVICE BlockLoader(const Params& p, const MappedTensor& cache, const BlockSource& from) : box_(find(p, cache, from)) {}

  DEVICE void into(CachedBlock<COLUMNS>& to, Barrier& full) const {
    if (lane() == 0) full.arrive_and_expect(to.BYTES);
    __syncwarp();
    if (lane() < BOXES) box_.load<CACHE, COLUMNS>(to, lane() * BOX_KEYS, full);
  }

 private:
  static constexpr int BOXES = BLOCK_KEYS / BOX_KEYS;

  DEVICE static Box find(const Params& p, const MappedTensor& cache, const BlockSource& from) {
    const int slot = from.slots.begin + lane() * BOX_KEYS, count = lane() < BOXES ? max(from.slots.end - slot, 0) : 0;
    const int page = count ? page_of(p, from.cache_row, slot) : 0, row = row_in_page(p, slot);
    return Box(cache, page, from.kv_head, {row, row + count});
  }

  const Box box_;
};

// Any page size. Each lane finds one row in 32.
template <int COLUMNS> class BlockLoader<Loader::gather, COLUMNS> {
 public:
  DEVICE BlockLoader(const Params& p, const Pool& pool, const BlockSource& from)
      : count_(from.slots.end - from.slots.begin) {
    UNROLL for (int i = 0; i < ceil_div(BLOCK_KEYS, WARP); i++) {
      const int row = i * WARP + lane(), slot = from.slots.begin + row;
      const int page = row < min(count_, BLOCK_KEYS) ? page_of(p, from.cache_row, slot) : 0;
      found_[i] = pool.row(page, row_in_page(p, slot), from.kv_head);
    }
  }

  DEVICE void into(CachedBlock<COLUMNS>& to, Barrier& full) const {
    gather_rows<BLOCK_KEYS, false>(to, 0, found_, 0, count_);
    full.arrive_after_copies();
  }

 private:
  const int count_;
  const char* found_[ceil_div(BLOCK_KEYS, WARP)];
};
