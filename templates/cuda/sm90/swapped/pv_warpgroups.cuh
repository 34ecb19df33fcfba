// The two PV warpgroups compute O^T = V^T P^T, with a channel to a row. Each warp has 64 adjacent channels, in four
// accumulators. ldmatrix transposes pairs of bytes, so a thread's two rows are the channels 2n and 2n + 1.
#pragma once
#include "sm90/swapped/queries.cuh"

class PvWarpgroup {
 public:
  DEVICE PvWarpgroup(Shared& shared) : shared_(shared) {}

  DEVICE void add(u32 item) {
    const Block& values = shared_.block(item);
    shared_.pipe.wait_full(item);
    Loaded next = load(values, 0);
    shared_.prob_pipe.wait_full(item);
    if (any_lane(shared_.must_rescale[item % 2])) rescale(shared_.rescale[item % 2]);
    UNROLL for (int step = 0; step < STEPS; step++) {
      u32 operands[PARTS][4];
      upcast(operands, next);
      fence_operands<4 * PARTS>(operands[0]);
      fence_operands<PARTS * FRAGMENT>(output_[0]);
      wgmma_fence();
      const u64 probs = mn_major(shared_.probs[item % 2], step);
      UNROLL for (int part = 0; part < PARTS; part++) wgmma_rs<TILE_ROWS>(output_[part], operands[part], probs);
      wgmma_commit();
      if (step + 1 < STEPS) next = load(values, step + 1);
      else arrive_for_warp(shared_.pipe.empty(item));
      wgmma_wait<0>();
      fence_operands<PARTS * FRAGMENT>(output_[0]);
      fence_operands<4 * PARTS>(operands[0]);
    }
    arrive_for_warp(shared_.prob_pipe.empty(item));
  }

  template <bool IS_SPLIT> DEVICE void store() const {
    const int channel = first_channel() + lane() / 4 * 2;
    UNROLL for (int i = 0; i < FRAGMENT; i++) {
      if (half_of(i) == 1) continue;
      const auto [address, factor] = shared_.results[query_of(i)];
      if (address) UNROLL for (int part = 0; part < PARTS; part++) {
          const float low = output_[part][i], high = output_[part][i + 2];
          if constexpr (IS_SPLIT) reinterpret_cast<float2*>(address + 4 * channel)[8 * part] = {low, high};
          else reinterpret_cast<u32*>(address + 2 * channel)[8 * part] = pack<O_TYPE>(low * factor, high * factor);
        }
    }
  }

 private:
  static constexpr int PARTS = 4, STEPS = BLOCK_KEYS / 16;

  // Of 16 keys. For each two parts and each eight keys, two channels of two keys.
  struct Loaded {
    u32 fours[2][4];
    float scales[4];
  };

  DEVICE static int first_channel() { return threadIdx.x / WARP % PV_WARPS * 64; }

  DEVICE static Loaded load(const Block& values, int step) {
    Loaded loaded;
    UNROLL for (int i = 0; i < 2; i++) {
      const u32 first = values.nope_chunk(lane() % 16, first_channel() / STEP_BYTES, lane() / 16);
      ldmatrix_trans(loaded.fours[i],
                     (INDICES ? first + i * STEP_BYTES : first ^ i * STEP_BYTES) + 16 * step * Block::ROW_BYTES);
    }
    UNROLL for (int i = 0; i < 4; i++) {
      loaded.scales[i] = values.scale(16 * step + i / 2 * 8 + first_column() + i % 2, first_channel());
    }
    return loaded;
  }

  DEVICE static void upcast(u32 (&to)[PARTS][4], const Loaded& from) {
    UNROLL for (int part = 0; part < PARTS; part++) {
      UNROLL for (int i = 0; i < 4; i++) {
        const u32 by_channel = __byte_perm(from.fours[part / 2][part % 2 * 2 + i / 2], 0, 0x3120);
        to[part][i] = Block::upcast(by_channel, i % 2, from.scales[i / 2 * 2], from.scales[i / 2 * 2 + 1]);
      }
    }
  }

  DEVICE void rescale(const float* factors) {
    UNROLL for (int i = 0; i < FRAGMENT; i++) {
      const float factor = factors[query_of(i)];
      UNROLL for (auto& part : output_) part[i] *= factor;
    }
  }

  Shared& shared_;
  float output_[PARTS][FRAGMENT] = {};
};

DEVICE void run_pv_warpgroups(const Params& p, Shared& shared) {
  ROLLED for (u32 iter = 0, item = 0;; iter++) {
    shared.work_pipe.wait_full(iter);
    const WorkTile& work = shared.work(iter);
    const u32 end = item + uniform(work.blocks);
    if (item == end) return;
    load_queries(p, shared, work);
    named_barrier_arrive(QUERIES_BARRIER, CONSUMER_THREADS);
    PvWarpgroup output(shared);
    ROLLED do output.add(item);
    while (++item != end);
    named_barrier_sync(RESULTS_BARRIER, CONSUMER_THREADS);
    if (uniform(work.is_split())) output.store<true>();
    else output.store<false>();
    arrive_for_warp(shared.work_pipe.empty(iter));
  }
}
