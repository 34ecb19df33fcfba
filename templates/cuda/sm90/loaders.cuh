// Three ways to bring a block of keys or values into shared memory: by TMA, by TMA over pages, or by cp.async.
//
// Each works in three steps, so that only the last has to wait for an empty stage: `look_up` asks for the page numbers,
// the constructor turns them into addresses, and `into` copies. `look_up_next` is a cheaper `look_up` for the block
// that follows another. Rows past the end arrive as zeros, and their page-table entries are never read. Over pages, the
// same goes for the first `unseen` rows, but for those in a box with later ones.
#pragma once
#include "common/page_cursor.cuh"
#include "sm90/tma.cuh"

// Where a block comes from. The slots count from the start of the cache's row, or of the page table's.
struct BlockSource {
  int cache_row, kv_head;
  Range slots;
  bool is_read_once = READS_KEYS_ONCE;  // only TMA gains by knowing that at run time

  DEVICE u64 policy() const { return is_read_once ? l2_policy<true>() : l2_policy<false>(); }
  DEVICE int keys_left() const { return slots.size(); }
};

// A kernel's parameters `k` and `v` are tensor maps for the first two loaders, and addresses for the third.
template <class AnyParams> DEVICE MappedTensor keys_in(const AnyParams& p, const TensorMap& k) {
  MappedTensor keys{k, LOADER == Loader::paged_tma ? p.k_head_stride : p.k_batch_stride, p.k_row_stride};
  if constexpr (TAIL_BOXES) keys.tail_map = &p.k_tail;
  return keys;
}
template <class AnyParams> DEVICE MappedTensor values_in(const AnyParams& p, const TensorMap& v) {
  MappedTensor values{v, LOADER == Loader::paged_tma ? p.v_head_stride : p.v_batch_stride, p.v_row_stride};
  if constexpr (TAIL_BOXES) values.tail_map = &p.v_tail;
  return values;
}

// What a lane knows of a block's pages: where its first slot lies, and the pages of that and every 32nd slot after it.
template <int COUNT> struct LanePages {
  PageCursor cursor;
  int numbers[COUNT];
};

template <Loader KIND, int COLUMNS> class BlockLoader;
template <int COLUMNS> using CachedBlock = SmemTile<BLOCK_KEYS, COLUMNS * bytes_of(KV_TYPE)>;

// TMA is slow to fill in zeros. So a tail box stops at the last step that a product reads.
template <int COLUMNS> constexpr int BOXED_BYTES =
    BLOCK_KEYS * round_up(COLUMNS * bytes_of(KV_TYPE), TAIL_BOXES ? STEP_BYTES : SWIZZLE_BYTES);

template <int COLUMNS> class BlockLoader<Loader::tma, COLUMNS> {
 public:
  struct Pages {};
  DEVICE static Pages look_up(const Params&, const BlockSource&, int) { return {}; }
  DEVICE static Pages look_up_next(const Params&, const BlockSource&, Pages) { return {}; }

  DEVICE BlockLoader(const Params&, const MappedTensor& cache, const BlockSource& from, Pages)
      : box_(cache, from.cache_row, from.kv_head, from.slots), policy_(from.policy()) {}

  DEVICE void into(CachedBlock<COLUMNS>& to, Barrier& full) const {
    if (!elect_one()) return;
    full.arrive_and_expect(BOXED_BYTES<COLUMNS>);
    box_.load<KV_TYPE, COLUMNS, TAIL_BOXES>(to, 0, full, policy_);
  }

 private:
  const Box box_;
  const u64 policy_;
};

// A lane finds each box of BOX_KEYS rows, which lies within one page.
template <int COLUMNS> class BlockLoader<Loader::paged_tma, COLUMNS> {
 public:
  using Pages = LanePages<1>;
  DEVICE static Pages look_up(const Params& p, const BlockSource& from, int unseen) {
    return read({p, from.cache_row, from.slots.begin + first_row()}, from, unseen);
  }
  DEVICE static Pages look_up_next(const Params& p, const BlockSource& from, const Pages& last) {
    return read(last.cursor.after<BLOCK_KEYS>(p), from);
  }

  DEVICE BlockLoader(const Params&, const MappedTensor& pool, const BlockSource& from, const Pages& pages)
      : pool_(pool),
        head_(from.kv_head),
        keys_(from.keys_left()),
        page_(pages.numbers[0]),
        row_(pages.cursor.row()),
        policy_(from.policy()) {}

  DEVICE void into(CachedBlock<COLUMNS>& to, Barrier& full) const {
    full.arrive_and_expect_if(lane() == 0, BOXED_BYTES<COLUMNS>);
    const auto copy = [&](const Box& box, int to_row) {
      box.load<KV_TYPE, COLUMNS, TAIL_BOXES>(to, to_row, full, policy_);
    };
    if (keys_ < BLOCK_KEYS) {
      const Range rows{row_, row_ + max(keys_ - first_row(), 0)};
      if (lane() < BOXES) copy(Box(pool_, head_, page_, rows), first_row());
      return;
    }
    // If each lane asked for its own box, ptxas would loop over them once for each subtile.
    ROLLED for (int i = 0; i < BOXES; i++) {
      const Box box(pool_, head_, shuffle(page_, i), shuffle(row_, i));
      if (elect_one()) copy(box, i * BOX_KEYS);
    }
  }

 private:
  static constexpr int BOXES = BLOCK_KEYS / BOX_KEYS;

  DEVICE static int first_row() { return lane() * BOX_KEYS; }
  DEVICE static Pages read(const PageCursor& cursor, const BlockSource& from, int unseen = 0) {
    return {cursor, cursor.page(first_row() < min(from.keys_left(), BLOCK_KEYS) && first_row() + BOX_KEYS > unseen)};
  }

  const MappedTensor pool_;
  const int head_, keys_, page_, row_;
  const u64 policy_;
};

// cp.async, for any page size. GATHER_WARPS warps divide a block, and each lane finds one in 32 of its warp's rows.
template <int COLUMNS> class BlockLoader<Loader::gather, COLUMNS> {
 public:
  static constexpr int ROWS = BLOCK_KEYS / GATHER_WARPS, ROWS_PER_LANE = ceil_div(ROWS, WARP);

  using Pages = LanePages<ROWS_PER_LANE>;
  DEVICE static Pages look_up(const Params& p, const BlockSource& from, int unseen) {
    return read(p, {p, from.cache_row, from.slots.begin + first_row() + lane()}, from, unseen);
  }
  DEVICE static Pages look_up_next(const Params& p, const BlockSource& from, const Pages& last) {
    return read(p, last.cursor.template after<BLOCK_KEYS>(p), from);
  }

  DEVICE BlockLoader(const Params& p, const Pool& pool, const BlockSource& from, const Pages& pages) {
    PageCursor cursor = pages.cursor;
    UNROLL for (int i = 0; i < ROWS_PER_LANE; i++, cursor = cursor.after<WARP>(p)) {
      found_[i] = pages.numbers[i] == NO_PAGE ? no_row() : pool.row(pages.numbers[i], cursor.row(), from.kv_head);
    }
  }

  DEVICE void into(CachedBlock<COLUMNS>& to, Barrier& full) const {
    gather_rows<ROWS, READS_KEYS_ONCE>(to, first_row(), found_, 0, AddressedRows{});
    full.arrive_after_cp_async();
  }

 private:
  DEVICE static int first_row() { return threadIdx.x / WARP % GATHER_WARPS * ROWS; }

  DEVICE static Pages read(const Params& p, PageCursor cursor, const BlockSource& from, int unseen = 0) {
    Pages pages{cursor};
    UNROLL for (int i = 0; i < ROWS_PER_LANE; i++, cursor = cursor.after<WARP>(p)) {
      const int row = first_row() + lane();
      pages.numbers[i] = cursor.page(row < from.keys_left() - i * WARP && row >= unseen - i * WARP);
    }
    return pages;
  }

  const char* found_[ROWS_PER_LANE];
};
