// The online softmax over transposed scores, where a query's keys are spread over all four warps.
//
// The row maxima lie in shared memory, and follow the logits only beyond RESCALE_THRESHOLD. So the usual block takes
// one vote, and nothing is reduced across threads until the end.
#pragma once
#include "common/logits.cuh"
#include "sm90/swapped/shared.cuh"

class TransposedSoftmax {
 public:
  // The warpgroup meets before it goes on.
  DEVICE explicit TransposedSoftmax(Shared& shared) : shared_(shared) {
    if (owns_query()) shared.row_max[own_query()] = INITIAL_MAX, shared.largest_logits[own_query()] = minus_infinity();
  }

  // Some threads each keep one query's numbers in shared memory.
  DEVICE static int own_query() { return threadIdx.x % WARPGROUP; }
  DEVICE static bool owns_query() { return own_query() < TILE_ROWS; }

  // Takes base-2 logits, and leaves P and the output's rescaling in `slot`.
  DEVICE void update(const float (&logits)[FRAGMENT], int slot, bool wants_largest) {
    float row_max[MY_QUERIES];
    read(row_max, shared_.row_max);
    bool outgrown = wants_largest;
    UNROLL for (int i = 0; i < FRAGMENT; i++) {
      if (half_of(i) == 0) outgrown |= fmaxf(logits[i], logits[i + 2]) - row_max[mine(i)] > RESCALE_THRESHOLD;
    }
    outgrown = named_barrier_any(1 + threadIdx.x / WARPGROUP, WARPGROUP, outgrown);
    if (__builtin_expect(any_lane(outgrown), 0)) {
      shared_.must_rescale[slot] = true;
      raise_maxima(logits, shared_.rescale[slot]);
      read(row_max, shared_.row_max);
    } else {
      shared_.must_rescale[slot] = false;
    }

    UNROLL for (int first = 0; first < FRAGMENT; first += 8) {
      u32 pairs[4];
      UNROLL for (int i = first; i < first + 8; i += 2) {
        const float low = exp2_approx(logits[i] - row_max[mine(i)]),
                    high = exp2_approx(logits[i + 1] - row_max[mine(i + 1)]);
        sums_[mine(i)] += low, sums_[mine(i + 1)] += high;
        pairs[i % 8 / 2] = pack<OPERAND>(low, high);
      }
      stmatrix(matrix_address(shared_.probs[slot], first / 8), pairs[0], pairs[1], pairs[2], pairs[3]);
    }
    fence_proxy_async();
  }

  // Of `own_query`. The whole warpgroup calls it.
  DEVICE float row_sum() {
    UNROLL for (float& sum : sums_) sum = lanes_sum<4, WARP>(sum);
    share(sums_);
    float total = 0;
    UNROLL for (const auto& sums : shared_.of_warps) total += sums[own_query() % TILE_ROWS];
    return total;
  }

 private:
  DEVICE static void read(float (&to)[MY_QUERIES], const float* of_all) {
    UNROLL for (int i = 0; i < FRAGMENT; i += 4) {
      const float2 both = *reinterpret_cast<const float2*>(of_all + query_of(i));
      to[mine(i)] = both.x, to[mine(i + 1)] = both.y;
    }
  }

  DEVICE void share(const float (&of_warp)[MY_QUERIES]) const {
    float* const to = shared_.of_warps[threadIdx.x / WARP % WARPS_PER_GROUP];
    if (lane() < 4) UNROLL for (int i = 0; i < FRAGMENT; i += 4) {
        *reinterpret_cast<float2*>(to + query_of(i)) = {of_warp[mine(i)], of_warp[mine(i + 1)]};
      }
    __syncwarp();
    sync_warpgroup();
  }

  DEVICE void raise_maxima(const float (&logits)[FRAGMENT], float* rescale) {
    float of_mine[MY_QUERIES];
    UNROLL for (int i = 0; i < FRAGMENT; i++) {
      if (half_of(i) == 0) of_mine[mine(i)] = lanes_max<4, WARP>(fmaxf(logits[i], logits[i + 2]));
    }
    share(of_mine);
    if (const int query = own_query(); owns_query()) {
      float largest = minus_infinity();
      UNROLL for (const auto& maxima : shared_.of_warps) largest = fmaxf(largest, maxima[query]);
      const float old = shared_.row_max[query], raised = largest - old > RESCALE_THRESHOLD ? largest : old;
      shared_.row_max[query] = raised, rescale[query] = exp2_approx(old - raised);
      shared_.largest_logits[query] = fmaxf(shared_.largest_logits[query], largest);
    }
    __syncwarp();
    sync_warpgroup();
    read(of_mine, rescale);
    UNROLL for (int i = 0; i < MY_QUERIES; i++) sums_[i] *= of_mine[i];
  }

  Shared& shared_;
  float sums_[MY_QUERIES] = {};  // over this thread's keys alone
};
