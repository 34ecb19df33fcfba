// Three ways for a warp to bring a block of keys or values into shared memory.
//
// Each works in three steps, so that only the last has to wait for a free stage: `look_up` asks for the page numbers,
// the constructor turns them into addresses, and `into` copies. Rows past the end arrive as zeros, and their page-table
// entries are never read.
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
  struct Pages {};
  DEVICE static Pages look_up(const Params&, const BlockSource&) { return {}; }

  DEVICE BlockLoader(const Params&, const MappedTensor& cache, const BlockSource& from, Pages)
      : box_(cache, from.cache_row, from.kv_head, from.slots) {}

  DEVICE void into(CachedBlock<COLUMNS>& to, Barrier& full) const {
    if (!elected()) return;
    full.arrive_and_expect(to.BYTES);
    box_.load<CACHE, COLUMNS, READS_KEYS_ONCE>(to, 0, full);
  }

 private:
  const Box box_;
};

// A lane to each box of BOX_KEYS rows, which lies within one page.
template <int COLUMNS> class BlockLoader<Loader::page_boxes, COLUMNS> {
 public:
  using Pages = int;
  DEVICE static Pages look_up(const Params& p, const BlockSource& from) {
    return page_of(p, from.cache_row, first_slot(from), rows_left(from));
  }

  DEVICE BlockLoader(const Params& p, const MappedTensor& cache, const BlockSource& from, Pages page)
      : box_(cache, page, from.kv_head, rows_in_page(p, from)) {}

  DEVICE void into(CachedBlock<COLUMNS>& to, Barrier& full) const {
    full.arrive_and_expect_if(lane() == 0, to.BYTES);
    copy_panels<CachedBlock<COLUMNS>::COUNT>(to, 0, full);
  }

  template <int COUNT> DEVICE void copy_panels(CachedBlock<COLUMNS>& to, int first, Barrier& full) const {
    if (lane() >= BOXES) return;
    UNROLL for (int i = 0; i < COUNT; i++)
        box_.load_panel<CACHE, READS_KEYS_ONCE>(to, first + i, lane() * BOX_KEYS, full);
  }

 private:
  static constexpr int BOXES = BLOCK_KEYS / BOX_KEYS;

  DEVICE static int first_slot(const BlockSource& from) { return from.slots.begin + lane() * BOX_KEYS; }
  DEVICE static int rows_left(const BlockSource& from) {
    return lane() < BOXES ? max(from.slots.end - first_slot(from), 0) : 0;
  }
  DEVICE static Range rows_in_page(const Params& p, const BlockSource& from) {
    const int row = row_in_page(p, first_slot(from));
    return {row, row + rows_left(from)};
  }

  const Box box_;
};

// Any page size. GATHERERS warps divide a block among them, and each lane finds one in 32 of its warp's rows.
template <int COLUMNS> class BlockLoader<Loader::gather, COLUMNS> {
 public:
  static constexpr int ROWS = BLOCK_KEYS / GATHERERS, EACH = ceil_div(ROWS, WARP);

  struct Pages {
    int numbers[EACH];
  };

  DEVICE static Pages look_up(const Params& p, const BlockSource& from) {
    Pages pages;
    UNROLL for (int i = 0; i < EACH; i++) {
      const int slot = from.slots.begin + first_row() + i * WARP + lane();
      pages.numbers[i] = page_of(p, from.cache_row, slot, slot < from.slots.end);
    }
    return pages;
  }

  DEVICE BlockLoader(const Params& p, const Pool& pool, const BlockSource& from, const Pages& pages)
      : count_(from.slots.end - from.slots.begin - first_row()) {
    UNROLL for (int i = 0; i < EACH; i++) {
      found_[i] =
          pool.row(pages.numbers[i], row_in_page(p, from.slots.begin + first_row() + i * WARP + lane()), from.kv_head);
    }
  }

  DEVICE void into(CachedBlock<COLUMNS>& to, Barrier& full) const {
    gather_rows<ROWS, READS_KEYS_ONCE>(to, first_row(), found_, 0, count_);
    full.arrive_after_copies();
  }

 private:
  DEVICE static int first_row() { return threadIdx.x / WARP % GATHERERS * ROWS; }

  const int count_;
  const char* found_[EACH];
};
