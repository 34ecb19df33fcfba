// Writes tokens to their slots of a cache, and quantises them if that is fp8. A chunk is eight channels of one head.
#pragma once
#include "common/eight.cuh"

// The keys, or the values. The strides of tokens are in bytes.
struct Part {
  const char* from;
  char* to;
  const float* descales;
  i64 token_stride, head_stride, page_stride, slot_stride, cached_head_stride, descale_stride, by_heads, by_chunks;
  int rows, heads, chunks;

  struct Place {
    u32 token, head, chunk;
  };

  DEVICE bool has(u32 item) const { return item < rows * chunks; }
  DEVICE Place place(u32 item) const {
    const u32 row = Divisor{u64(by_chunks)}.quotient(item), token = Divisor{u64(by_heads)}.quotient(row);
    return {token, row - token * heads, item - row * chunks};
  }

  DEVICE const char* source(Place at) const { return from + at.token * token_stride + at.head * head_stride; }
  DEVICE char* target(u32 page, u32 row, u32 head) const {
    return to + page * page_stride + row * slot_stride + head * cached_head_stride;
  }
  DEVICE char* in_slot(const Params& p, int slot, u32 head) const {
    const u32 page = Divisor{u64(p.by_page_size)}.quotient(slot);
    return target(page, slot - page * p.page_size, head);
  }
  DEVICE float descale(u32 head) const { return KV_TYPE != TYPE && descales ? descales[head * descale_stride] : 1; }
};

#define PART(name)                                                                                                     \
  Part {                                                                                                               \
    p.name, p.name##_cache, p.name##_descale, p.name##_token_stride, p.name##_head_stride,                             \
        p.name##_cache_batch_stride, p.name##_cache_token_stride, p.name##_cache_head_stride, p.name##_descale_stride, \
        p.by_##name##_heads, p.by_##name##_chunks, p.name##_rows, p.name##_heads, p.name##_chunks                      \
  }

DEVICE bool is_written(const Params& p, int slot) { return slot >= p.first_slot && slot < p.capacity; }

template <Type RESULT> DEVICE Eight<RESULT> converted(const Eight<TYPE>& numbers, float descale) {
  if constexpr (RESULT == TYPE) {
    return numbers;
  } else {
    const float scale = __frcp_rn(descale);
    float scaled[8];
    UNROLL for (int i = 0; i < 8; i++) scaled[i] = numbers[i] * scale;
    return Eight<RESULT>::of(scaled);
  }
}

// For a decode, the time is latency. So a thread asks for all its chunks, slots and descales in one round trip.
class Chunk {
 public:
  DEVICE void load(const Params& p, const Part& part, u32 item) {
    if (!part.has(item)) return;
    place_ = part.place(item);
    numbers_ = Eight<TYPE>::at(part.source(place_), place_.chunk);
    slot_ = p.slots ? p.slots[place_.token * p.slots_stride] : place_.token;
    descale_ = part.descale(place_.head);
  }

  DEVICE void store(const Params& p, const Part& part) const {
    if (!is_written(p, slot_)) return;
    Eight<KV_TYPE>::at(part.in_slot(p, slot_, place_.head), place_.chunk) = converted<KV_TYPE>(numbers_, descale_);
  }

 private:
  Eight<TYPE> numbers_;
  int slot_ = -1;
  Part::Place place_;
  float descale_;
};
