// Merges the splits of one request in one round trip through L2, where `merge_in_scratch` takes three.
//
// A mailbox is the scratch for one CTA's partial rows, marked so that a reader can tell whether they have arrived. Each
// CTA empties its mailbox and draws tickets before it starts. Each ticket stands for some of the rows, which the last
// to draw it merges. That CTA knows that the others are running, so it may wait for their mail however few SMs are
// free. A cluster could not: it starts only where all its CTAs fit at once.
#pragma once
#include "sm80/decode/merge.cuh"

// One to each warp scheduler. They merge the mail, which more would share among fewer CTAs.
constexpr int MAIL_WARPS = 4, MAIL_THREADS = MAIL_WARPS * WARP;

class Mailboxes {
 public:
  // Reads no memory, so it can run before the predecessor ends.
  DEVICE explicit Mailboxes(const Params& p) : p_(p) {
    const u32 tile = blockIdx.z * gridDim.x + blockIdx.x;
    rows_ = static_cast<PartialRow*>(p.partials) + tile * p.scratch_rows * splits();
    const int tickets = min(ceil_div(p.scratch_rows * SLICES, MAIL_THREADS), TICKETS);
    // One CTA would take a round trip for each ticket's rows. Holding back one ticket each spreads them.
    const bool holds_back = tickets > 1 && lane() % splits() == blockIdx.y;
    draws_ = threadIdx.x < THREADS - WARP || lane() >= tickets ? NEVER : holds_back ? LATE : EARLY;
    counter_ = p.counters + 1 + tile * TICKETS + lane();  // 0 is the prefill kernel's
    asm volatile("" : "+l"(rows_), "+l"(counter_), "+r"(draws_));
  }

  // The last warp calls it before it reads the lengths: the fence takes little longer than they take to arrive.
  DEVICE void open() {
    constexpr uint4 NOTHING = {EMPTY, EMPTY, EMPTY, EMPTY};
    uint4* mine = reinterpret_cast<uint4*>(rows_ + blockIdx.y) + lane();
    ROLLED for (int row = 0; row < p_.scratch_rows; row++, mine += splits() * (SLICES + 1)) {
      UNROLL for (int i = 0; i <= SLICES; i += WARP) if (i + lane() <= SLICES) store_relaxed(mine + i, NOTHING);
    }
    __syncwarp();
    release_for_tickets();
    draw(EARLY);
  }

  // All the CTAs of a request call it, even with no rows, to end the drawing.
  // The first `warps` have results. It has a barrier after its last read of their memory.
  DEVICE void merge(Shared& shared, const Split& split, int warps) {
    draw(LATE);
    const QTile tile = tile_of_cta(p_, split, 0);
    const int items = uniform(tile.rows) * SLICES;
    __syncthreads();
    ROLLED for (int first = 0; first < items; first += THREADS) {
      const u32 item = first + threadIdx.x, row = item / SLICES, slice = item % SLICES;
      const auto of_warp = [&](int i, float4* slices) { return shared.warps[i].results[row].read<1>(slice, slices); };
      if (item < items) {
        const MergedSlices<1, MAIL_WARPS> merged(warps, LaneGroups{}, of_warp);
        merged.for_each_slice<SLICES>(slice, [&](int, const PartialSlice& part) { post(part, row, slice); });
      }
      __syncwarp();
    }
    const u32 won = __ballot_sync(ALL_LANES, ticket_ == splits() - 1);
    if (won) acquire_tickets();
    if (threadIdx.x == THREADS - 1) shared.tickets_won = won;
    __syncthreads();
    merge_rows(tile, items, uniform(WARPS == MAIL_WARPS || threadIdx.x < MAIL_THREADS ? shared.tickets_won : 0));
  }

 private:
  static constexpr u32 EMPTY = 0xffffffff;  // a NaN. Each 8 bytes show for themselves whether they have arrived.
  static constexpr int TICKETS = 4, NEVER = 0, EARLY = 1, LATE = 2;

  DEVICE static u32 splits() { return gridDim.y; }

  DEVICE void draw(int when) {
    if (draws_ == when) ticket_ = draw_ticket(counter_, splits());
    __syncwarp();
  }

  DEVICE void post(const PartialSlice& part, int row, int slice) const {
    const auto word = [](float x) { return __float_as_uint(x); };
    const auto marker = [](float x) { return min(__float_as_uint(x), EMPTY - 1); };
    PartialRow& to = rows_[row * splits() + blockIdx.y];
    const float4 output = part.output;
    store_relaxed(&to.output[slice], {marker(output.x), word(output.y), marker(output.z), word(output.w)});
    if (slice == 0) store_relaxed(&to.max_and_sum, {marker(part.row_max), word(part.row_sum), 0, 0});
  }

  // Whole warps wait together. Else ptxas would guard every shuffle of the kernel against divergence.
  DEVICE void merge_rows(const QTile& tile, int items, u32 won) const {
    ROLLED for (int first = 0; won && first < items; first += MAIL_THREADS) {
      if (!(won >> first / MAIL_THREADS % TICKETS & 1)) continue;
      const u32 item = min(first + threadIdx.x, items - 1), row = item / SLICES, slice = item % SLICES;
      const RowEpilogue epilogue(p_, tile.row(row));
      const PartialRow* const mail = rows_ + row * splits();
      const PartialSlice total = collect_all(mail, slice);
      if (first + threadIdx.x < items) epilogue.store(p_, slice, total);
      __syncwarp();
    }
  }

  // Each size has code of its own, as an absent split costs as many instructions as any.
  template <int MAX_COUNT = 2> DEVICE static PartialSlice collect_all(const PartialRow* mail, int slice) {
    if constexpr (MAX_COUNT < MAX_SPLITS) {
      if (splits() > MAX_COUNT) return collect_all<2 * MAX_COUNT>(mail, slice);
    }
    return collect<MAX_COUNT>(mail, slice);
  }

  template <int MAX_COUNT> DEVICE static PartialSlice collect(const PartialRow* mail, int slice) {
    PartialSlice parts[MAX_COUNT];
    spin_until([&] {
      u32 largest = 0;
      UNROLL for (int i = 0; i < MAX_COUNT; i++) {
        float4 stats = {INITIAL_MAX};
        load_relaxed_if(i <= MAX_COUNT / 2 || i < splits(), &mail[i].max_and_sum, stats);
        load_relaxed_if(i <= MAX_COUNT / 2 || i < splits(), &mail[i].output[slice], parts[i].output);
        parts[i].row_max = stats.x, parts[i].row_sum = stats.y;
      }
      UNROLL for (const auto& [output, row_max, row_sum] : parts) {
        largest =
            max(largest, max(max(__float_as_uint(output.x), __float_as_uint(output.z)), __float_as_uint(row_max)));
      }
      return !any_lane(largest == EMPTY);
    });
    return PartialSlice().with(parts);
  }

  const Params& p_;
  PartialRow* rows_;  // by row, and then by split
  u32* counter_;
  int draws_;
  u32 ticket_ = EMPTY;
};
