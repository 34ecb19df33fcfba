// Loads the keys of wide heads, and their values unless those are the keys.
#pragma once
#include "sm90/keys/key_walk.cuh"

class KeyLoader {
 public:
  DEVICE static void prefetch(const Params& p) {
    prefetch_tensor_map(p.k);
    prefetch_tensor_map(p.v);
  }

  DEVICE static const char* query_part(const Params& p, const QueryRow& row) {
    return row.in(p.q, p.q_batch_stride, p.q_row_stride, p.q_head_stride);
  }

  DEVICE void start(const Params& p, const WorkTile& work) {
    walk_.start(p, work);
    older_.row = newer_.row = -1;
  }

  DEVICE void prepare_next(const Params&) {}

  // The values stay a block behind the keys, so a work tile ends with two of theirs.
  DEVICE void load_next(const Params& p, Shared& shared, u32 item, bool is_last) {
    if (has_own_values(p) && (is_last || any_lane(older_.row >= 0))) {
      const FoundBlock block = walk_.earlier(is_last ? 1 : 2, is_last ? newer_ : older_);
      older_.row = -1;
      load<HEAD_DIM_V>(p, shared, item, block, values_in(p, p.v));
    } else {
      const FoundBlock block = walk_.advance(p);
      older_ = newer_, newer_ = block.slot;
      load<HEAD_DIM>(p, shared, item, block, keys_in(p, p.k));
      if (has_own_values(p)) shared.release(item);  // this warpgroup has no use for keys
    }
  }

 private:
  template <int COLUMNS>
  DEVICE static void load(const Params&, Shared& shared, u32 item, const FoundBlock& block, const Pool& pool) {
    shared.pipe.wait_empty(item);
    block.gather<COLUMNS>(shared.block(item), pool);
    shared.pipe.full(item).warp_arrive_after_cp_async();
  }

  template <int COLUMNS> DEVICE static void load(const Params& p, Shared& shared, u32 item, const FoundBlock& block,
                                                 const MappedTensor& tensor) {
    shared.pipe.wait_empty(item);
    shared.pipe.full(item).arrive_and_expect_if(lane() == 0, NOPE_SUBTILES * SUBTILE_BYTES / WARPS_PER_GROUP);
    block.copy_share<NOPE_SUBTILES>(shared.block(item).nope, tensor, shared.pipe.full(item));
  }

  KeyWalk walk_;
  Slot older_ = {}, newer_ = {};  // of the blocks whose values are still to come; a row of -1 stands for none
};
