// Applies the rotary embedding to a step's queries and keys, and writes its keys and values to a server's cache.
//
// The first CTAs take the keys, the next the values, and the rest the queries. A thread takes two chunks. Where they
// turn, they hold eight whole pairs, so that a result may replace its source.
#pragma once
#include "common/cache_write.cuh"
#include "ptx/memory.cuh"
#include "ptx/warp.cuh"

class Pairs {
 public:
  // Reads no memory, so it can run before the predecessor ends.
  DEVICE Pairs(const Params& p, const Part& part, u32 item)
      : place(part.place(item)), turns_(place.chunk < p.rotary_chunks), source_(part.source(place)) {
    const bool is_halved = turns_ && !p.interleaved;
    chunks_[0] = is_halved ? place.chunk / 2 : place.chunk;
    chunks_[1] = chunks_[0] + (is_halved ? p.rotary_chunks / 2 : 1);
    cos_ = p.cos + place.token * p.cos_stride, sin_ = p.sin + place.token * p.sin_stride;
  }

  DEVICE void load_and_turn(const Params& p) {
    Eight<TYPE> cos[2], sin[2];
    UNROLL for (int i = 0; i < 2; i++) {
      numbers_[i] = Eight<TYPE>::at(source_, chunks_[i]);
      if (turns_) cos[i] = Eight<TYPE>::at(cos_, chunks_[i]), sin[i] = Eight<TYPE>::at(sin_, chunks_[i]);
    }
    if (!turns_) return;
    if (p.interleaved) turn<1>(cos, sin);
    else turn<8>(cos, sin);
  }

  template <Type RESULT> DEVICE void store(char* head, float descale = 1) const {
    UNROLL for (int i = 0; i < 2; i++) Eight<RESULT>::at(head, chunks_[i]) = converted<RESULT>(numbers_[i], descale);
  }

  const Part::Place place;

 private:
  // Among the thread's 16 numbers, those of a pair are DISTANCE apart.
  template <int DISTANCE> DEVICE void turn(const Eight<TYPE> (&cos)[2], const Eight<TYPE> (&sin)[2]) {
    float turned[2][8];
    UNROLL for (int i = 0; i < 16; i++) {
      const int other = i ^ DISTANCE;
      const float across = numbers_[other / 8][other % 8] * sin[i / 8][i % 8];
      turned[i / 8][i % 8] = fmaf(numbers_[i / 8][i % 8], cos[i / 8][i % 8], i < other ? -across : across);
    }
    UNROLL for (int i = 0; i < 2; i++) numbers_[i] = Eight<TYPE>::of(turned[i]);
  }

  const bool turns_;
  const char *source_, *cos_, *sin_;
  int chunks_[2];
  Eight<TYPE> numbers_[2];
};

DEVICE void await_tokens() { pdl_wait(), pdl_launch_dependents(); }

DEVICE void rotate_keys(const Params& p, u32 item) {
  const Part keys = PART(k);
  if (!keys.has(item)) return;
  Pairs pairs(p, keys, item);
  const auto [token, head, _] = pairs.place;
  await_tokens();
  const int slot = load_if(token < p.slot_count, p.slots + token * p.slots_stride, -1);
  const float descale = keys.descale(head);
  pairs.load_and_turn(p);
  if (is_written(p, slot)) pairs.store<KV_TYPE>(keys.in_slot(p, slot, head), descale);
  if (p.k_out) pairs.store<TYPE>(p.k_out + token * p.k_out_token_stride + head * p.k_out_head_stride);
}

DEVICE void write_values(const Params& p, u32 cta) {
  const Part values = PART(v);
  Chunk chunks[2];
  await_tokens();
  UNROLL for (int i = 0; i < 2; i++) chunks[i].load(p, values, (2 * cta + i) * THREADS + threadIdx.x);
  UNROLL for (const Chunk& chunk : chunks) chunk.store(p, values);
}

DEVICE void rotate_queries(const Params& p, u32 item) {
  const Part queries = {p.q, p.q_out, p.q_descale, p.q_token_stride, p.q_head_stride, 0, p.q_out_token_stride,
                        p.q_out_head_stride, p.q_descale_stride, p.by_q_heads, p.by_k_chunks, p.q_rows, p.q_heads,
                        p.k_chunks};
  if (!queries.has(item)) return;
  Pairs pairs(p, queries, item);
  char* const target = queries.target(0, pairs.place.token, pairs.place.head);
  await_tokens();
  const float descale = queries.descale(Divisor{u64(p.by_group_size)}.quotient(pairs.place.head));
  pairs.load_and_turn(p);
  if (KV_TYPE != TYPE && p.quantises_queries) pairs.store<KV_TYPE>(target, descale);
  else pairs.store<TYPE>(target);
}

extern "C" __global__ __launch_bounds__(THREADS) void rotate(const __grid_constant__ Params p) {
  const auto item = [](u32 cta) { return 2 * (cta * THREADS + threadIdx.x); };
  if (blockIdx.x < p.first_value_cta) rotate_keys(p, item(blockIdx.x));
  else if (blockIdx.x < p.first_query_cta) write_values(p, blockIdx.x - p.first_value_cta);
  else rotate_queries(p, item(blockIdx.x - p.first_query_cta));
}
