// How blocks of keys or values get from the cache into the stages that the consumers multiply.
#pragma once
#include "attention/loaders.cuh"
#include "pipeline.cuh"
#include "ptx/math.cuh"

constexpr int LOADING_THREADS = LOADER == Loader::gather ? WARP : 1;

// The cache's type is the product's, so blocks land in their stage.
template <Type TYPE, int COLUMNS, bool WIDENS = TYPE != CACHE> struct Supply {
  using Load = BlockLoader<LOADER, COLUMNS>;

  struct Buffers {
    CachedBlock<COLUMNS> stages[STAGES];
  };

  struct Pipe : Pipeline<STAGES> {
    DEVICE void init() { Pipeline::init(LOADING_THREADS, CONSUMERS); }
  };

  DEVICE static void deliver(const Load& load, Buffers& buffers, Pipe& pipe, u32 item) {
    pipe.wait_for_room(item);
    load.into(buffers.stages[pipe.stage(item)], pipe.full(item));
  }

  DEVICE static void finish(Buffers&, Pipe&, u32) {
    if constexpr (LOADER == Loader::gather) wait_for_all_copies();
  }
};

// fp8 blocks land aside, and each is widened into its stage while the next is on its way.
template <Type TYPE, int COLUMNS> struct Supply<TYPE, COLUMNS, true> {
  using Load = BlockLoader<LOADER, COLUMNS>;

  struct Buffers {
    Panels<BLOCK_KEYS, 2 * COLUMNS> stages[STAGES];
    CachedBlock<COLUMNS> narrow[2];
  };

  struct Pipe : Pipeline<STAGES> {
    Barrier landed[2];

    DEVICE void init() {
      Pipeline::init(WARP, CONSUMERS);
      UNROLL for (Barrier& barrier : landed) barrier.init(LOADING_THREADS);
    }
  };

  DEVICE static void deliver(const Load& load, Buffers& buffers, Pipe& pipe, u32 item) {
    load.into(buffers.narrow[item % 2], pipe.landed[item % 2]);
    finish(buffers, pipe, item);
  }

  // Widens the last of `items` blocks.
  DEVICE static void finish(Buffers& buffers, Pipe& pipe, u32 items) {
    if (items == 0) return;
    const u32 item = items - 1;
    pipe.landed[item % 2].wait(item / 2 % 2);
    pipe.wait_for_room(item);
    __syncwarp();
    ROLLED for (int chunk = lane() / 16; chunk < round_up(COLUMNS / 16, 2); chunk += 2) {
      const auto& stage = buffers.stages[pipe.stage(item)];
      widen_column(stage.chunk(lane() % 16, 2 * chunk), buffers.narrow[item % 2].chunk(lane() % 16, chunk));
    }
    fence_for_async_readers();
    pipe.full(item).arrive();
  }

 private:
  // One chunk of every 16th row becomes two.
  DEVICE static void widen_column(u32 to, u32 from) {
    constexpr int STEP = 16 * PANEL_ROW_BYTES, STEPS = BLOCK_KEYS / 16, AHEAD = smaller(STEPS, LOADS_AHEAD);
    uint4 chunks[STEPS];
    UNROLL for (int i = 0; i < AHEAD; i++) chunks[i] = load_chunk(from + i * STEP);
    UNROLL for (int i = 0; i < STEPS; i++) {
      const uint4 x = chunks[i];
      store_chunk(to + i * STEP, {widen<TYPE>(x.x, 0), widen<TYPE>(x.x, 1), widen<TYPE>(x.y, 0), widen<TYPE>(x.y, 1)});
      store_chunk((to ^ 16) + i * STEP, {widen<TYPE>(x.z, 0), widen<TYPE>(x.z, 1), widen<TYPE>(x.w, 0), widen<TYPE>(x.w, 1)});
      if (i + AHEAD < STEPS) chunks[i + AHEAD] = load_chunk(from + (i + AHEAD) * STEP);
    }
  }

  static constexpr int LOADS_AHEAD = SUPPLIER_REGISTERS >= 56 ? 4 : 2;
};
