// TMA copies between a request's rows in global memory and a tile in shared memory. See docs/design/tma.md.
//
// TMA clips at a tensor's end, but we must clip at a request's: a store would overwrite the next request, and a load
// would bring values that may be NaN, which no probability of 0 cancels. So our tensor maps have the axes (column,
// mapped, row, fine, coarse). The row axis is far longer than any request, and the last two axes add any offset to the
// address, modulo 2^64. We pick the offset that makes the row axis end where the request does. That wrap-around, and
// strides that do not nest, are observed behaviour which the manuals do not promise.
//
// The mapped axis counts heads, and the request goes into the offset. In a pool it counts pages, which spares the
// producer a multiplication, and the head goes into the offset. jitattn/families/sm90/tensor_maps.py makes these maps.
#pragma once
#include "common/smem_tile.cuh"
#include "ptx/tma.cuh"

constexpr int AXIS_BITS = 30, AXIS_SIZE = 1 << AXIS_BITS, FINE_BITS = 4;

// The strides are in bytes.
struct MappedTensor {
  const TensorMap& map;
  i64 unmapped_stride, row_stride;
  const TensorMap* tail_map = nullptr;  // for the last subtile, if that has a narrower box
};

class Box {
 public:
  // One that starts at `rows.begin`, and takes nothing from `rows.end` on.
  DEVICE Box(const MappedTensor& tensor, int unmapped, int mapped, Range rows)
      : map_(tensor.map),
        tail_map_(tensor.tail_map),
        mapped_(mapped),
        row_(AXIS_SIZE - rows.size()),
        offset_(unmapped * tensor.unmapped_stride + (rows.end - AXIS_SIZE) * tensor.row_stride) {}

  // One that needs no clipping.
  DEVICE Box(const MappedTensor& tensor, int unmapped, int mapped, int first_row)
      : map_(tensor.map),
        tail_map_(tensor.tail_map),
        mapped_(mapped),
        row_(first_row),
        offset_(unmapped * tensor.unmapped_stride) {}

  template <Type TYPE, int COLUMNS, bool ONCE = false, class Buffer>
  DEVICE void load(Buffer& to, int first_row, Barrier& full) const {
    load<TYPE, COLUMNS>(to, first_row, full, l2_policy<ONCE>());
  }

  template <Type TYPE, int COLUMNS, bool HAS_TAIL = false, class Buffer>
  DEVICE void load(Buffer& to, int first_row, Barrier& full, u64 policy) const {
    UNROLL for (int i = 0; i < subtiles<TYPE, COLUMNS>(); i++) {
      const TensorMap& map = HAS_TAIL && i + 1 == subtiles<TYPE, COLUMNS>() ? *tail_map_ : map_;
      tma_load(to.subtile(i) + first_row * SWIZZLE_BYTES, map, subtile<TYPE>(i), full, policy);
    }
  }

  // Into every CTA of the cluster.
  template <Type TYPE, bool ONCE, class Buffer>
  DEVICE void load_subtile(Buffer& to, int index, int first_row, Barrier& full) const {
    const u32 address = to.subtile(index) + first_row * SWIZZLE_BYTES;
    if constexpr (CLUSTER_CTAS > 1) tma_multicast<CLUSTER_CTAS>(address, map_, subtile<TYPE>(index), full);
    else tma_load(address, map_, subtile<TYPE>(index), full, l2_policy<ONCE>());
  }

  template <Type TYPE, int COLUMNS, class Buffer> DEVICE void store(const Buffer& from) const {
    UNROLL for (int i = 0; i < subtiles<TYPE, COLUMNS>(); i++) tma_store(map_, subtile<TYPE>(i), from.subtile(i));
  }

  template <Type TYPE, int COLUMNS> DEVICE void prefetch() const {
    UNROLL for (int i = 0; i < subtiles<TYPE, COLUMNS>(); i++) tma_prefetch(map_, subtile<TYPE>(i));
  }

  // Some of the columns, which the buffer holds from its start. The first begins a subtile.
  template <Type TYPE, class Buffer> DEVICE void store_columns(const Buffer& from, Range columns) const {
    constexpr int WIDTH = SWIZZLE_BYTES / bytes_of(TYPE);
    UNROLL for (int i = 0; i < ceil_div(columns.size(), WIDTH); i++) {
      tma_store(map_, subtile<TYPE>(columns.begin / WIDTH + i), from.subtile(i));
    }
  }

 private:
  template <Type TYPE, int COLUMNS> DEVICE static constexpr int subtiles() {
    return ceil_div(COLUMNS * bytes_of(TYPE), SWIZZLE_BYTES);
  }

  template <Type TYPE> DEVICE Coordinates subtile(int index) const {
    const int fine = (offset_ >> FINE_BITS) % AXIS_SIZE, coarse = offset_ >> (FINE_BITS + AXIS_BITS);
    return {{index * (SWIZZLE_BYTES / bytes_of(TYPE)), mapped_, row_, fine, coarse}};
  }

  const TensorMap& map_;
  const TensorMap* tail_map_;
  int mapped_, row_;
  u64 offset_;
};
