// The work of wide heads: the prefill kernel's tiles, in its order, with its splits.
//
// With 64 rows to a block of keys and values, L2 could not keep up. So where TMA loads, two CTAs share a tile of 128
// rows, and each loads half of every block for both.
#pragma once
#include "common/tiles/claims.cuh"
#include "common/tiles/merge.cuh"
#include "sm90/warpgroups.cuh"

// This CTA's queries of a tile, as common/q_tile.cuh gives those of a split. A request's first tile may have none.
class PackedRows {
 public:
  DEVICE explicit PackedRows(const Tile& tile) : kv_head(tile.kv_head), tile_(tile) {
    const int first = tile.first_token_of(cluster_rank());
    first_token_ = max(first, 0);
    rows = first < 0 ? 0 : min(tile.request.q_length - first, GROUP_TOKENS) * PACKED_HEADS;
  }

  int kv_head, rows;

  // Rows past the last are copies of it.
  DEVICE QueryRow row(int index) const {
    const u32 flat = max(min(index, rows - 1), 0);
    const int token = first_token_ + flat / PACKED_HEADS;
    return {tile_.request_index, token, tile_.request.q_start + token, tile_.head + int(flat % PACKED_HEADS), kv_head};
  }

  DEVICE Range tokens() const { return {first_token_, row(WGMMA_ROWS).token + 1}; }

 private:
  const Tile& tile_;
  int first_token_;
};

struct WorkTile {
  Tile claimed;

  DEVICE int block_count() const { return claimed.blocks; }
  DEVICE const Request& request() const { return claimed.request; }
  DEVICE int request_index() const { return claimed.request_index; }
  DEVICE Range keys() const { return claimed.keys; }
  DEVICE int cache_row(const Params&) const { return claimed.cache_row; }
  DEVICE PackedRows tile(const Params&) const { return PackedRows(claimed); }
  DEVICE bool is_split() const { return claimed.is_split(); }

  template <int FIRST, int COUNT> DEVICE void store_partial(const Params& p, int row, const float* fragment) const {
    if (row < tile(p).rows) partial_tile(p, claimed.split_id).store_columns<FIRST, COUNT>(in_tile(row), fragment);
  }
  DEVICE void store_max_and_sum(const Params& p, int half, float row_max, float row_sum) const {
    partial_tile(p, claimed.split_id).max_and_sum[in_tile(fragment_row(half))] = {row_max, row_sum};
  }

  DEVICE void finish(const Params&) const {}

 private:
  DEVICE static int in_tile(int row) { return cluster_rank() * WGMMA_ROWS + row; }
};

// All four warps of the PV warpgroup use this together, but only the first finds tiles.
class Scheduler {
 public:
  struct Memory {
    Splitting splitting;
    TileOrder orders[WARP];   // each lane's, for which the warp has no registers
    Barrier claim_landed[2];  // the CTAs share their stages, so neither is two tiles ahead
    int claims[2];

    DEVICE void init() { UNROLL for (Barrier& barrier : claim_landed) barrier.init(1); }
  };

  DEVICE Scheduler(const Params& p, Memory& memory) : claim_(claim(p)) {
    if (uniform(threadIdx.x / WARP) > 0) return;
    start_order(p, memory.orders[0], memory.splitting);
    const TileOrder mine = memory.orders[0].resumed(p);
    __syncwarp();
    memory.orders[lane()] = mine;
    __syncwarp();
  }

  // Once for each tile, shortly before `next`. A tile that is claimed early may be started late.
  DEVICE void look_ahead(const Params& p) { claim_ = claim(p); }

  DEVICE const WorkTile& next(const Params& p, Memory& memory, u32 iter, WorkTile& slot) {
    if (uniform(threadIdx.x / WARP) == 0) {
      take_claim(p, memory.orders[lane()], memory.splitting, shared_claim(memory, iter), slot.claimed);
    }
    sync_warpgroup();
    return slot;
  }

  // In a mixed batch the decode kernel started us once the inputs were ready, and we must only not end before it.
  DEVICE static void start_kernel(const Params& p) {
    if (!p.decode_tokens) pdl_wait();
    pdl_launch_dependents();
  }
  DEVICE static void end_kernel(const Params& p, const Memory& memory) {
    merge_splits(p, memory.splitting, cluster_rank() * blockDim.x + threadIdx.x);
    pdl_wait();
  }

 private:
  DEVICE static int claim(const Params& p) { return threadIdx.x < WARP && cluster_rank() == 0 ? claim_tile(p) : 0; }

  // The first CTA claims for both.
  DEVICE int shared_claim(Memory& memory, u32 iter) const {
    Barrier& landed = memory.claim_landed[iter % 2];
    if (cluster_rank() == 0) {
      if (CLUSTER_CTAS > 1 && lane() == 0) send_to(1, memory.claims[iter % 2], claim_, landed);
      return uniform(claim_);
    }
    landed.arrive_and_expect_if(lane() == 0, sizeof(int));
    landed.wait(iter / 2 % 2);
    return uniform(memory.claims[iter % 2]);
  }

  int claim_;
};
