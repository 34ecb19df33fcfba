// Merges the pieces of one request in one round trip through L2, where `merge_in_scratch` takes three.
//
// Each thread block empties its mailbox and draws tickets before it starts. Each ticket stands for some of the rows,
// which the last to draw it merges. That one knows that the others are running, so it may wait for their mail however
// few multiprocessors are free. A cluster could not: it starts only where all its thread blocks fit at once.
#pragma once
#include "sm90/decode/merge.cuh"

class Mailboxes {
 public:
  // Reads no memory, so it can run before the predecessor ends.
  DEVICE explicit Mailboxes(const Params& p) : p_(p) {
    const u32 unit = blockIdx.z * gridDim.x + blockIdx.x;
    rows_ = static_cast<PartialRow*>(p.partials) + unit * p.scratch_rows * pieces();
    const int tickets = min(ceil_div(p.scratch_rows * SLICES, THREADS), TICKETS);
    // One thread block would take a round trip for each ticket's rows. Holding back one ticket each spreads them.
    const bool holds_back = tickets > 1 && lane() % pieces() == blockIdx.y;
    draws_ = threadIdx.x < THREADS - WARP || lane() >= tickets ? NEVER : holds_back ? LATE : EARLY;
    counter_ = p.counters + 1 + unit * TICKETS + lane();  // 0 is the prefill kernel's
    asm volatile("" : "+l"(rows_), "+l"(counter_), "+r"(draws_));
  }

  // The last warp calls it before it reads the lengths: the fence takes little longer than they take to arrive.
  DEVICE void open() {
    constexpr uint4 NOTHING = {EMPTY, EMPTY, EMPTY, EMPTY};
    uint4* mine = reinterpret_cast<uint4*>(rows_ + blockIdx.y) + lane();
    ROLLED for (int row = 0; row < p_.scratch_rows; row++, mine += pieces() * (SLICES + 1)) {
      UNROLL for (int i = 0; i <= SLICES; i += WARP) if (i + lane() <= SLICES) store_relaxed(mine + i, NOTHING);
    }
    __syncwarp();
    release_for_tickets();
    draw(EARLY);
  }

  // For the wait for the first keys, which is the only idle time that a short request has.
  DEVICE void prepare(const Unit& unit) {
    first_result_ = RowResult(p_, unit.row(threadIdx.x / SLICES));
    first_result_.pin();
  }

  // All the thread blocks of a request call it, even with no rows, to end the drawing.
  // It has a barrier after its last read of the warps' memory.
  DEVICE void merge(Shared& shared, const Piece& piece) {
    draw(LATE);
    const Unit unit = unit_of_team(p_, piece, 0);
    const int items = uniform(unit.rows) * SLICES;
    __syncthreads();
    ROLLED for (int first = 0; first < items; first += THREADS) {
      const u32 item = first + threadIdx.x, row = item / SLICES, slice = item % SLICES;
      if (item < items) post(merged_warps(p_, shared.warps[0].results[row], slice), row, slice);
      __syncwarp();
    }
    const u32 won = __ballot_sync(ALL_LANES, ticket_ == pieces() - 1);
    if (won) acquire_tickets();
    if (threadIdx.x == THREADS - 1) shared.tickets_won = won;
    __syncthreads();
    merge_rows(unit, items, uniform(shared.tickets_won));
  }

 private:
  static constexpr u32 EMPTY = 0xffffffff;  // a NaN. Each 8 bytes show for themselves whether they have arrived.
  static constexpr int TICKETS = 4, NEVER = 0, EARLY = 1, LATE = 2;

  DEVICE static u32 pieces() { return gridDim.y; }

  DEVICE void draw(int when) {
    if (draws_ == when) ticket_ = draw_ticket(counter_, pieces());
    __syncwarp();
  }

  DEVICE void post(const PartialSlice& part, int row, int slice) const {
    const auto word = [](float x) { return __float_as_uint(x); };
    const auto marker = [](float x) { return min(__float_as_uint(x), EMPTY - 1); };
    PartialRow& to = rows_[row * pieces() + blockIdx.y];
    const float4 output = part.output;
    store_relaxed(&to.output[slice], {marker(output.x), word(output.y), marker(output.z), word(output.w)});
    if (slice == 0) store_relaxed(&to.base_and_sum, {marker(part.base), word(part.sum), 0, 0});
  }

  // Whole warps wait together. Else ptxas would guard every shuffle of the kernel against divergence.
  DEVICE void merge_rows(const Unit& unit, int items, u32 won) const {
    ROLLED for (int first = 0; won && first < items; first += THREADS) {
      if (!(won >> first / THREADS % TICKETS & 1)) continue;
      const u32 item = min(first + threadIdx.x, items - 1), row = item / SLICES, slice = item % SLICES;
      const RowResult result = first ? RowResult(p_, unit.row(row)) : first_result_;
      const PartialRow* const mail = rows_ + row * pieces();
      const PartialSlice total = pieces() > 2 ? collect<MOST_PIECES>(mail, slice) : collect<2>(mail, slice);
      if (first + threadIdx.x < items) result.store(p_, slice, total);
      __syncwarp();
    }
  }

  template <int MOST> DEVICE static PartialSlice collect(const PartialRow* mail, int slice) {
    PartialSlice parts[MOST];
    spin_until([&] {
      u32 largest = 0;
      UNROLL for (int i = 0; i < MOST; i++) {
        float4 ends = {NO_KEY_YET};
        load_relaxed_if(i < 2 || i < pieces(), &mail[i].base_and_sum, ends);
        load_relaxed_if(i < 2 || i < pieces(), &mail[i].output[slice], parts[i].output);
        parts[i].base = ends.x, parts[i].sum = ends.y;
      }
      UNROLL for (const auto& [output, base, sum] : parts) {
        largest = max(largest, max(max(__float_as_uint(output.x), __float_as_uint(output.z)), __float_as_uint(base)));
      }
      return !any_lane(largest == EMPTY);
    });
    return PartialSlice().with(parts);
  }

  const Params& p_;
  PartialRow* rows_;  // by row, and then by piece
  u32* counter_;
  int draws_;
  u32 ticket_ = EMPTY;
  RowResult first_result_;
};
