// One warp's rows of a tile: which queries they are, and their way in and out of shared memory.
#pragma once
#include "common/epilogue.cuh"
#include "ptx/fragments.cuh"
#include "sm80/prefill/gemm.cuh"
#include "sm80/prefill/row_copy.cuh"

// One is made for each use. Were the thread's index not read anew, all that follows from it would be computed once for
// all tiles, and take the registers of the main loop.
class WarpRows {
 public:
  DEVICE explicit WarpRows(const Tile& tile) : tile_(tile) {}

  // The tile's row that this thread holds in a half of a fragment.
  DEVICE u32 index(int fragment, int half) const { return first() + 16 * fragment + 8 * half + thread() % WARP / 4; }

  // Empty if the request is too short to reach this warp.
  DEVICE Range tokens() const {
    return {max(token(first()), 0),
            min(token(first() + WARP_ROWS - 1) + 1, min(tile_.first_token + TILE_TOKENS, tile_.request.q_length))};
  }

  DEVICE bool exist() const { return tokens().begin < tokens().end; }

  // A row of padding is a copy of the nearest query.
  DEVICE QueryRow query(u32 index) const {
    const int nearest = clamp(token(index), 0, tile_.request.q_length - 1);
    const int head = tile_.head + index % PACKED_HEADS;
    return {tile_.request_index, nearest, tile_.request.q_start + nearest, head, tile_.kv_head};
  }

  DEVICE void start_loading(const Params& p, QueryTile& buffer) const {
    const QueryRow row = query(copy_.row_to_find());
    copy_.start(buffer, row.in(p.q, p.q_batch_stride, p.q_row_stride, p.q_head_stride), WARP_ROWS);
    cp_async_commit();
  }

  // One more group of copies must have been committed since.
  DEVICE const QueryTile& finish_loading(QueryTile& buffer) const {
    cp_async_wait<1>();
    copy_.finish(buffer);
    __syncwarp();
    return buffer;
  }

  // Normalises one of this thread's rows, stores its LSE, and leaves its output in `buffer`.
  DEVICE void stage(const Params& p, OutputTile& buffer, u32 index, const float* output, float row_max,
                    float row_sum) const {
    const QueryRow row = query(index);
    const FinalScale scale = FinalScale::of(row_max, row_sum, sink_of(p, row.head));
    const float factor = scale.factor * value_descale(p, row.request, row.kv_head);
    UNROLL for (int chunk = 0; chunk < HEAD_DIM_V / 8; chunk++) {
      const u32 pair = pack<O_TYPE>(output[4 * chunk] * factor, output[4 * chunk + 1] * factor);
      store_word(buffer.chunk(index, chunk) + thread() % 4 * 4, pair);
    }
    if (p.lse && thread() % 4 == 0 && exists(index)) store_lse(p, row.request, row.head, row.row, scale.lse);
  }

  // By way of shared memory, eight lanes write 128 adjacent bytes.
  DEVICE void store_staged(const Params& p, const OutputTile& buffer) const {
    const u32 to_find = copy_.row_to_find();
    char* const found = exists(to_find) ? output_row(p, query(to_find)) : nullptr;
    __syncwarp();
    UNROLL for (int pass = 0; pass < Copy::PASSES; pass++) {
      uint4* const to = reinterpret_cast<uint4*>(shuffle_among_eight(found, pass));
      UNROLL for (int first = 0; first < HEAD_DIM_V / 8; first += 8) {
        const u32 chunk = first + thread() % 8;
        const uint4 x = load_chunk(buffer.chunk(copy_.first_row() + pass * Copy::STEP, chunk));
        if (to && chunk < HEAD_DIM_V / 8) store_global(to + chunk, x);
      }
    }
  }

 private:
  using Copy = RowCopy<WARP, WARP_ROWS, HEAD_DIM, Q_TYPE, QK_TYPE>;

  DEVICE u32 thread() const { return copy_.thread(); }
  DEVICE u32 first() const { return thread() / WARP * WARP_ROWS; }
  DEVICE int token(u32 index) const { return tile_.first_token + index / PACKED_HEADS; }
  DEVICE bool exists(u32 index) const { return u32(token(index)) < tile_.request.q_length && !is_spare(index); }

  const Tile& tile_;
  const Copy copy_;
};
