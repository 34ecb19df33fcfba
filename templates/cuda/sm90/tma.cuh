// Copies between a request's rows in global memory and panels in shared memory, by the copy engine.
//
// The engine clips at a tensor's end, but we must clip at a request's: a store would overwrite the next request, and a
// load would bring values that may be NaN, which no weight of 0 cancels. So our tensor maps have the axes (column,
// mapped, row, fine, coarse). The row axis is far longer than any request, and the last two axes add any offset to the
// address, modulo 2^64. We pick the offset that makes the row axis end where the request does.
//
// The mapped axis counts heads, and the request goes into the offset. In a pool it counts pages, which spares the
// loader a multiplication, and the head goes into the offset. jitattn/backends/cuda/maps.py makes these maps.
#pragma once
#include "common/smem_tile.cuh"
#include "ptx/tma.cuh"

constexpr int AXIS_BITS = 30, AXIS_SIZE = 1 << AXIS_BITS, FINE_BITS = 4;

// The strides are in bytes.
struct MappedTensor {
  const TensorMap& map;
  i64 unmapped_stride, row_stride;
};

class Box {
 public:
  // One that starts at `rows.begin`, and takes nothing from `rows.end` on.
  DEVICE Box(const MappedTensor& tensor, int unmapped, int mapped, Range rows)
      : map_(tensor.map),
        mapped_(mapped),
        row_(AXIS_SIZE - (rows.end - rows.begin)),
        offset_(unmapped * tensor.unmapped_stride + (rows.end - AXIS_SIZE) * tensor.row_stride) {}

  // One that needs no clipping.
  DEVICE Box(const MappedTensor& tensor, int unmapped, int mapped, int first_row)
      : map_(tensor.map), mapped_(mapped), row_(first_row), offset_(unmapped * tensor.unmapped_stride) {}

  template <Type TYPE, int COLUMNS, bool ONCE = false, class Buffer>
  DEVICE void load(Buffer& to, int first_row, Barrier& landed) const {
    UNROLL for (int i = 0; i < panels<TYPE, COLUMNS>(); i++) load_panel<TYPE, ONCE>(to, i, first_row, landed);
  }

  template <Type TYPE, bool ONCE, class Buffer>
  DEVICE void load_panel(Buffer& to, int index, int first_row, Barrier& landed) const {
    load_box<ONCE>(to.panel(index) + first_row * PANEL_ROW_BYTES, map_, panel<TYPE>(index), landed);
  }

  template <Type TYPE, int COLUMNS, class Buffer> DEVICE void store(const Buffer& from) const {
    UNROLL for (int i = 0; i < panels<TYPE, COLUMNS>(); i++) store_box(map_, panel<TYPE>(i), from.panel(i));
  }

 private:
  template <Type TYPE, int COLUMNS> DEVICE static constexpr int panels() {
    return ceil_div(COLUMNS * bytes_of(TYPE), PANEL_ROW_BYTES);
  }

  template <Type TYPE> DEVICE Coordinates panel(int index) const {
    const int fine = (offset_ >> FINE_BITS) % AXIS_SIZE, coarse = offset_ >> (FINE_BITS + AXIS_BITS);
    return {{index * (PANEL_ROW_BYTES / bytes_of(TYPE)), mapped_, row_, fine, coarse}};
  }

  const TensorMap& map_;
  int mapped_, row_;
  u64 offset_;
};
