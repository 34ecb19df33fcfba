// Writes tokens to their slots of a cache, and quantises them if that is fp8. A chunk is eight channels of one head.
//
// For a decode, its time is latency. So a thread asks for all its chunks, slots and descales in one round trip.
#pragma once
#include "common/eight.cuh"
#include "ptx/warp.cuh"

// The keys, or the values. The strides of tokens are in bytes.
struct Part {
  const char* from;
  char* to;
  const float* descales;
  i64 token_stride, head_stride, page_stride, slot_stride, cached_head_stride, descale_stride, by_heads, by_chunks;
  int rows, heads, chunks;
};

#define PART(name)                                                                                                     \
  Part {                                                                                                               \
    p.name, p.name##_cache, p.name##_descale, p.name##_token_stride, p.name##_head_stride,                             \
        p.name##_cache_batch_stride, p.name##_cache_token_stride, p.name##_cache_head_stride, p.name##_descale_stride, \
        p.by_##name##_heads, p.by_##name##_chunks, p.name##_rows, p.name##_heads, p.name##_chunks                      \
  }

class Chunk {
 public:
  DEVICE void load(const Params& p, const Part& part, u32 item) {
    if (item >= part.rows * part.chunks) return;
    const u32 row = Divisor{u64(part.by_chunks)}.quotient(item), token = Divisor{u64(part.by_heads)}.quotient(row);
    index_ = item - row * part.chunks, head_ = row - token * part.heads;
    numbers_ = Eight<TYPE>::at(part.from + token * part.token_stride + head_ * part.head_stride, index_);
    slot_ = p.slots ? p.slots[token * p.slots_stride] : token;
    if (KV_TYPE != TYPE && part.descales) descale_ = part.descales[head_ * part.descale_stride];
  }

  DEVICE void store(const Params& p, const Part& part) const {
    if (slot_ < p.first_slot || slot_ >= p.capacity) return;
    const u32 page = Divisor{u64(p.by_page_size)}.quotient(slot_), row = slot_ - page * p.page_size;
    char* const head = part.to + page * part.page_stride + row * part.slot_stride + head_ * part.cached_head_stride;
    Eight<KV_TYPE>::at(head, index_) = converted<KV_TYPE>();
  }

 private:
  template <Type RESULT> DEVICE Eight<RESULT> converted() const {
    if constexpr (RESULT == TYPE) {
      return numbers_;
    } else {
      const float scale = __frcp_rn(descale_);
      float scaled[8];
      UNROLL for (int i = 0; i < 8; i++) scaled[i] = numbers_[i] * scale;
      return Eight<RESULT>::of(scaled);
    }
  }

  Eight<TYPE> numbers_;
  int slot_ = -1;
  u32 head_, index_;
  float descale_ = 1;
};

extern "C" __global__ __launch_bounds__(THREADS) void scatter(const __grid_constant__ Params p) {
  const Part parts[2] = {PART(k), PART(v)};
  const u32 first = blockIdx.x * THREAD_CHUNKS * THREADS + threadIdx.x;
  Chunk chunks[2 * THREAD_CHUNKS];
  pdl_wait();
  pdl_launch_dependents();
  UNROLL for (int i = 0; i < 2 * THREAD_CHUNKS; i++) chunks[i].load(p, parts[i % 2], first + i / 2 * THREADS);
  UNROLL for (int i = 0; i < 2 * THREAD_CHUNKS; i++) chunks[i].store(p, parts[i % 2]);
}
