// Where a query row lies, and the storing of its merged result.
#pragma once
#include "common/partial.cuh"

// One query of one head.
struct QueryRow {
  int request, token, row;  // `row` counts from the start of q, and `token` from the request's
  int head, kv_head;

  // Its address in a tensor that is laid out like q. The strides are in bytes.
  template <class T> DEVICE T* in(T* tensor, i64 batch_stride, i64 row_stride, i64 head_stride) const {
    return tensor + request * batch_stride + row * row_stride + head * head_stride;
  }
};

DEVICE char* output_row(const Params& p, const QueryRow& row) {
  return row.in(p.out, p.out_batch_stride, p.out_row_stride, p.out_head_stride);
}

// All that storing a row takes but its partial results, so that it can be fetched while those are on their way.
class RowEpilogue {
 public:
  DEVICE RowEpilogue(const Params& p, const QueryRow& row)
      : row_(row),
        output_(reinterpret_cast<uint2*>(output_row(p, row))),
        sink_(sink_of(p, row.head)),
        descale_(value_descale(p, row.request, row.kv_head)) {}

  DEVICE void store(const Params& p, int slice, const PartialSlice& all) const {
    const FinalScale scale = FinalScale::of(all.row_max, all.row_sum, sink_);
    const float factor = scale.factor * descale_;
    output_[slice] = {pack<O_TYPE>(all.output.x * factor, all.output.y * factor),
                      pack<O_TYPE>(all.output.z * factor, all.output.w * factor)};
    if (p.lse && slice == 0) store_lse(p, row_.request, row_.head, row_.row, scale.lse);
  }

 private:
  QueryRow row_;
  uint2* output_;
  float sink_, descale_;
};
