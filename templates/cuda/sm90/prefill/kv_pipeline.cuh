// The buffers through which blocks of keys or values get from the cache to the consumers.
#pragma once
#include "ptx/math.cuh"
#include "sm90/loaders.cuh"
#include "sm90/pipeline.cuh"

constexpr int LOADING_THREADS = LOADER == Loader::gather ? GATHERERS * WARP : 1;

// The cache's type is the product's, so blocks land in the stage that is multiplied.
template <Type TYPE, int COLUMNS, bool WIDENS = TYPE != CACHE> struct Supply {
  // A gathering warp does not wait for its copies, so it cannot fence them itself.
  static constexpr bool READER_FENCES = LOADER == Loader::gather;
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

  DEVICE static void widen(Buffers&, Pipe&, u32) {}
};

// fp8 blocks land aside, and a warpgroup of its own widens them into their stages.
template <Type TYPE, int COLUMNS> struct Supply<TYPE, COLUMNS, true> {
  static constexpr bool READER_FENCES = false;
  using Load = BlockLoader<LOADER, COLUMNS>;

  struct Buffers {
    Panels<BLOCK_KEYS, 2 * COLUMNS> stages[STAGES];
    CachedBlock<COLUMNS> landings[2];
  };

  struct Pipe : Pipeline<STAGES> {
    Pipeline<2> landing;

    DEVICE void init() {
      Pipeline::init(WARPGROUP / WARP, CONSUMERS);
      landing.init(LOADING_THREADS, WARPGROUP / WARP);
    }
  };

  DEVICE static void deliver(const Load& load, Buffers& buffers, Pipe& pipe, u32 item) {
    pipe.landing.wait_for_room(item);
    load.into(buffers.landings[item % 2], pipe.landing.full(item));
  }

  DEVICE static void widen(Buffers& buffers, Pipe& pipe, u32 item) {
    const int row = threadIdx.x % 16;
    pipe.landing.wait_until_full(item);
    pipe.wait_for_room(item);
    ROLLED for (int chunk = threadIdx.x % WARPGROUP / 16; chunk < COLUMNS / 16; chunk += WARPGROUP / 16) {
      widen_column(buffers.stages[pipe.stage(item)].chunk(row, 2 * chunk),
                   buffers.landings[item % 2].chunk(row, chunk));
    }
    fence_for_async_readers();
    __syncwarp();
    pipe.landing.free(item).arrive_if(lane() == 0);
    pipe.full(item).arrive_if(lane() == 0);
  }

 private:
  // One chunk of every 16th row becomes two.
  DEVICE static void widen_column(u32 to, u32 from) {
    constexpr int STEP = 16 * PANEL_ROW_BYTES, STEPS = BLOCK_KEYS / 16, AHEAD = 2;
    uint4 chunks[STEPS];
    UNROLL for (int i = 0; i < AHEAD; i++) chunks[i] = load_chunk(from + i * STEP);
    UNROLL for (int i = 0; i < STEPS; i++) {
      store_chunk(to + i * STEP, widened(chunks[i].x, chunks[i].y));
      store_chunk((to ^ 16) + i * STEP, widened(chunks[i].z, chunks[i].w));
      if (i + AHEAD < STEPS) chunks[i + AHEAD] = load_chunk(from + (i + AHEAD) * STEP);
    }
  }

  DEVICE static uint4 widened(u32 low, u32 high) {
    return {widen_to<TYPE>(low, 0), widen_to<TYPE>(low, 1), widen_to<TYPE>(high, 0), widen_to<TYPE>(high, 1)};
  }
};
