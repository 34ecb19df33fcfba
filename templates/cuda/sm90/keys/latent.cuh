// Loads MLA's keys: their RoPE part from k, and their NoPE part from v.
#pragma once
#include "sm90/keys/key_walk.cuh"

class KeyLoader {
 public:
  DEVICE static void prefetch(const Params& p) {
    prefetch_tensor_map(p.k);
    prefetch_tensor_map(p.v);
  }

  DEVICE static const char* query_part(const Params& p, const QueryRow& row) {
    return RowGather::finds_rope() ? row.in(p.q, p.q_batch_stride, p.q_row_stride, p.q_head_stride)
                                   : row.in(p.qv, p.qv_batch_stride, p.qv_row_stride, p.qv_head_stride);
  }

  DEVICE void start(const Params& p, const WorkTile& work) { walk_.start(p, work); }

  DEVICE void prepare_next(const Params&) {}

  DEVICE void load_next(const Params& p, Shared& shared, u32 item, bool) {
    const FoundBlock block = walk_.advance(p);
    shared.pipe.wait_empty(item);
    load(p, block, shared.block(item), shared.pipe.full(item), keys_in(p, p.k), values_in(p, p.v));
  }

 private:
  DEVICE static void load(const Params&, const FoundBlock& block, Block& to, Barrier& full, const Pool& k,
                          const Pool& v) {
    block.gather<NOPE_DIM>(to, RowGather::finds_rope() ? k : v);
    full.warp_arrive_after_cp_async();
  }

  DEVICE static void load(const Params& p, const FoundBlock& block, Block& to, Barrier& full, const MappedTensor& k,
                          const MappedTensor& v) {
    full.arrive_and_expect_if(lane() == 0, (1 + NOPE_SUBTILES) * SUBTILE_BYTES / WARPS_PER_GROUP);
    block.copy_share<1>(to.rope, k, full);
    block.copy_share<NOPE_SUBTILES>(to.nope, v, full);
  }

  KeyWalk walk_;
};
