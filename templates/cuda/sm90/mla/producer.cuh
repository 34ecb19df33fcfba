// Finds the jobs, and brings in their queries and keys. All four warps of the first warpgroup do this together.
#pragma once
#include "sm90/loaders.cuh"
#include "sm90/mla/shared.cuh"

// Gathers 16 rows to a warp. Half of the lanes find the rows' rotary parts, and half their latent parts.
struct RowGather {
  static constexpr int ROWS = WARP / 2;

  DEVICE static int row() { return threadIdx.x / WARP * ROWS + lane() % ROWS; }
  DEVICE static bool finds_rotary() { return lane() < ROWS; }

  // `count` of the block's rows exist.
  template <bool READ_ONCE> DEVICE static void into(Block& to, Barrier& full, const char* address, int count) {
    const int first_row = threadIdx.x / WARP * ROWS;
    gather_rows<ROWS, READ_ONCE>(to.rotary, first_row, &address, 0, count - first_row);
    gather_rows<ROWS, READ_ONCE>(to.latent, first_row, &address, ROWS, count - first_row);
    full.expect_copies();
    __syncwarp();
    full.arrive_if(lane() == 0);
  }
};

// Each lane looks up one slot of a block: that of its row if it gathers, or else the first of its box.
constexpr bool GATHERS = LOADER == Loader::gather;
DEVICE int looked_up_row() { return GATHERS ? RowGather::row() : lane() * BOX_KEYS; }

DEVICE LanePages<1> look_up(const Params& p, const PageCursor& cursor, const BlockSource& from) {
  const bool paged = !GATHERS || p.page_table, used = looked_up_row() < min(from.keys_left(), STEP_KEYS);
  return {cursor, cursor.page(paged && used, paged ? 0 : from.cache_row)};
}

// Any page size.
DEVICE void load_keys(const Params& p, Block& to, Barrier& full, const Pool& k, const Pool& v, const BlockSource& from,
                      const LanePages<1>& pages) {
  const Pool pool = RowGather::finds_rotary() ? k : v;
  const char* const key = pool.row(pages.numbers[0], pages.cursor.row(), from.kv_head);
  RowGather::into<READS_KEYS_ONCE>(to, full, key, from.keys_left());
}

// Pages that the copy engine can take. Each warp asks for a quarter of the latent panels.
DEVICE void load_keys(const Params& p, Block& to, Barrier& full, const MappedTensor& k, const MappedTensor& v,
                      const BlockSource& from, const LanePages<1>& pages) {
  constexpr int PANELS = decltype(to.latent)::COUNT / WARPS_A_GROUP;
  const int warp = uniform(threadIdx.x / WARP);
  full.arrive_and_expect_if(lane() == 0, sizeof(Block) / WARPS_A_GROUP);
  if (warp == 0) BlockLoader<Loader::page_boxes, HEAD_DIM>(p, k, from, pages).copy_panels<1>(to.rotary, 0, full);
  __syncwarp();
  BlockLoader<Loader::page_boxes, HEAD_DIM_V>(p, v, from, pages).copy_panels<PANELS>(to.latent, warp * PANELS, full);
  __syncwarp();
}

class Supplier {
 public:
  DEVICE Supplier(const Params& p, Shared& shared) : p_(p), shared_(shared), share_(p) {
    if (p.balances) share_.survey(shared.survey, [] { gather_warpgroup(); });
    else share_.take_whole(blockIdx.z);
  }

  DEVICE void fill_up_to(u32 end_item) {
    ROLLED for (; item_ < end_item && steps_left_ >= 0; item_++) {
      if (steps_left_ > 0) supply_keys();
      else supply_job();
    }
  }

 private:
  DEVICE void supply_keys() {
    const BlockSource from = from_;
    const LanePages<1> pages = pages_;
    from_.slots.begin += STEP_KEYS;
    steps_left_--;
    pages_ = look_up(p_, pages.cursor.after<STEP_KEYS>(p_), from_);
    shared_.pipe.wait_for_room(item_);
    load_keys(p_, shared_.block(item_), shared_.pipe.full(item_), keys_in(p_, p_.k), values_in(p_, p_.v), from, pages);
  }

  DEVICE void supply_job() {
    const Job job = next_job();
    shared_.pipe.wait_for_room(item_);
    if (threadIdx.x == 0) shared_.job(turn_) = job;
    __syncwarp();
    turn_++;
    steps_left_ = job.steps ? job.steps : -1;
    if (job.steps == 0) return shared_.pipe.full(item_).arrive_if(lane() == 0);

    const Unit unit = job.unit(p_);
    const int start = job.piece.request.k_start;
    from_ = {uniform(cache_row(p_, job.piece.request_index)),
             unit.kv_head,
             {uniform(start + job.piece.keys.begin), uniform(start + job.piece.keys.end)}};
    pages_ = look_up(p_, {p_, from_.cache_row, from_.slots.begin + looked_up_row()}, from_);
    const QueryRow row = unit.row(RowGather::row());
    const char* const query = RowGather::finds_rotary()
                                  ? row.in(p_.q, p_.q_batch_stride, p_.q_row_stride, p_.q_head_stride)
                                  : row.in(p_.qv, p_.qv_batch_stride, p_.qv_row_stride, p_.qv_head_stride);
    RowGather::into<false>(shared_.block(item_), shared_.pipe.full(item_), query, unit.rows);
  }

  DEVICE Job next_job() {
    for (Job job; extra_rows_.next(p_, job.piece) || share_.next(job.piece);) {
      extra_rows_.follow(p_, job.piece);
      const Unit unit = job.unit(p_);
      if (uniform(unit.rows) <= 0) continue;
      job.piece.keys.end = min(job.piece.keys.end, job.piece.request.keys_seen_by_any(p_, unit.tokens()).end);
      job.steps = uniform(job.piece.steps());
      return job;
    }
    return {};
  }

  const Params& p_;
  Shared& shared_;
  Share share_;
  ExtraRows extra_rows_;
  u32 turn_ = 0, item_ = 0;
  int steps_left_ = 0;  // of the current job; -1 after the last
  BlockSource from_ = {};
  LanePages<1> pages_ = {};  // for the next step
};
