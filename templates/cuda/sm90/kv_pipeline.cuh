// The buffers through which blocks of keys or values get from the cache to the consumers.
#pragma once
#include "ptx/math.cuh"
#include "sm90/loaders.cuh"
#include "sm90/pipeline.cuh"

constexpr int LOADING_THREADS = LOADER == Loader::gather ? GATHER_WARPS * WARP : 1;

// The cache's type is the product's, so blocks land in the stage that is multiplied.
template <Type TYPE, int COLUMNS, bool UPCASTS = TYPE != KV_TYPE> struct KvPipeline {
  // A gathering warp does not wait for its copies, so it cannot fence them itself.
  static constexpr bool READER_FENCES = LOADER == Loader::gather;
  using Load = BlockLoader<LOADER, COLUMNS>;

  struct Buffers {
    CachedBlock<COLUMNS> stages[STAGES];
  };

  struct Pipe : Pipeline<STAGES> {
    DEVICE void init() { Pipeline::init(LOADING_THREADS, CONSUMERS); }
  };

  DEVICE static void produce(const Load& load, Buffers& buffers, Pipe& pipe, u32 item) {
    pipe.wait_empty(item);
    load.into(buffers.stages[pipe.stage(item)], pipe.full(item));
  }

  DEVICE static void upcast(Buffers&, Pipe&, u32) {}
};

// fp8 blocks land in a staging buffer, and a warpgroup of its own upcasts them into their stages.
template <Type TYPE, int COLUMNS> struct KvPipeline<TYPE, COLUMNS, true> {
  static constexpr bool READER_FENCES = false;
  using Load = BlockLoader<LOADER, COLUMNS>;

  struct Buffers {
    SmemTile<BLOCK_KEYS, 2 * COLUMNS> stages[STAGES];
    CachedBlock<COLUMNS> staging[2];
  };

  struct Pipe : Pipeline<STAGES> {
    Pipeline<2> staging;

    DEVICE void init() {
      Pipeline::init(WARPGROUP / WARP, CONSUMERS);
      staging.init(LOADING_THREADS, WARPGROUP / WARP);
    }
  };

  DEVICE static void produce(const Load& load, Buffers& buffers, Pipe& pipe, u32 item) {
    pipe.staging.wait_empty(item);
    load.into(buffers.staging[item % 2], pipe.staging.full(item));
  }

  DEVICE static void upcast(Buffers& buffers, Pipe& pipe, u32 item) {
    const int row = threadIdx.x % 16;
    pipe.staging.wait_full(item);
    pipe.wait_empty(item);
    ROLLED for (int chunk = threadIdx.x % WARPGROUP / 16; chunk < COLUMNS / 16; chunk += WARPGROUP / 16) {
      upcast_column(buffers.stages[pipe.stage(item)].chunk(row, 2 * chunk),
                    buffers.staging[item % 2].chunk(row, chunk));
    }
    fence_proxy_async();
    __syncwarp();
    pipe.staging.empty(item).arrive_if(lane() == 0);
    pipe.full(item).arrive_if(lane() == 0);
  }

 private:
  // One chunk of every 16th row becomes two.
  DEVICE static void upcast_column(u32 to, u32 from) {
    constexpr int STEP = 16 * SWIZZLE_BYTES, STEPS = BLOCK_KEYS / 16, AHEAD = 2;
    uint4 chunks[STEPS];
    UNROLL for (int i = 0; i < AHEAD; i++) chunks[i] = load_chunk(from + i * STEP);
    UNROLL for (int i = 0; i < STEPS; i++) {
      store_chunk(to + i * STEP, upcast_eight(chunks[i].x, chunks[i].y));
      store_chunk((to ^ 16) + i * STEP, upcast_eight(chunks[i].z, chunks[i].w));
      if (i + AHEAD < STEPS) chunks[i + AHEAD] = load_chunk(from + (i + AHEAD) * STEP);
    }
  }

  DEVICE static uint4 upcast_eight(u32 low, u32 high) {
    return {upcast_to<TYPE>(low, 0), upcast_to<TYPE>(low, 1), upcast_to<TYPE>(high, 0), upcast_to<TYPE>(high, 1)};
  }
};
