// Writes new keys and values into the cache, and applies the rotary embedding to the keys and the queries.
//
// A thread takes eight channels of one head. Each new token has CTAs of its own, and so has each query after those.
#pragma once
#include "common/eight.cuh"
#include "common/paged_kv.cuh"

constexpr int KEY_CHUNKS = HEAD_DIM / 8, VALUE_CHUNKS = HEAD_DIM_V / 8;

// A row of a dense or a packed tensor.
struct Token {
  int request, row;
  int place;  // within the request, or -1 for padding

  // A whole warp calls it. Dense requests have `rows` each.
  DEVICE static Token find(const Params& p, const int* offsets, int rows, int index) {
    if (!offsets) return {index / rows, index % rows, index % rows};
    int first = 0;
    ROLLED for (int count = p.batch; count > 1;) {  // each round trip leaves one request in 32
      const int step = ceil_div(count, WARP), mine = lane() * step;
      const int start = load_if(mine < count, offsets + first + mine, MAX_INT);
      const int passed = warp_max(start <= index ? mine : 0);
      first += passed, count = min(step, count - passed);
    }
    return {first, index, offsets[first] <= index && index < offsets[first + 1] ? index - offsets[first] : -1};
  }

  template <class T> DEVICE T* in(T* tensor, int head, i64 batch_stride, i64 row_stride, i64 head_stride) const {
    return tensor + request * batch_stride + row * row_stride + head * head_stride;
  }
};

// The tables have the queries' type, or are float32. Their rows need not be aligned.
DEVICE float table_entry(const Params& p, const void* table, i64 index) {
  if (Q_TYPE == Type::e4m3 && !p.rotary_wide) {
    return unpack_f16(upcast_to_f16(static_cast<const unsigned char*>(table)[index], 0)).x;
  }
  return load_as_float(table, index, p.rotary_wide ? Type::f32 : Q_TYPE);
}

// A chunk of `head`, at its request's first position plus `steps`. 8 divides the pairs, so a chunk turns whole or not.
template <Type TYPE> DEVICE Eight<TYPE> rotated(const Params& p, const char* head, int chunk, int request, int steps) {
  const Eight<TYPE> mine = Eight<TYPE>::at(head, chunk);
  const int half = p.rotary_pairs / 8;
  if (chunk >= 2 * half) return mine;
  const bool is_interleaved = p.rotary_interleaved, is_first_half = chunk < half;
  const Eight<TYPE> other = Eight<TYPE>::at(head, is_interleaved ? chunk : is_first_half ? chunk + half : chunk - half);
  const i64 position = (p.rotary_seqlens ? p.rotary_seqlens : p.cache_seqlens)[request] + steps;
  float turned[8];
  UNROLL for (int i = 0; i < 8; i++) {
    const int pair = is_interleaved ? 4 * chunk + i / 2 : 8 * (is_first_half ? chunk : chunk - half) + i;
    const float cos = table_entry(p, p.rotary_cos, position * p.rotary_cos_stride + pair);
    const float sin = table_entry(p, p.rotary_sin, position * p.rotary_sin_stride + pair);
    const bool leads = is_interleaved ? i % 2 == 0 : is_first_half;
    turned[i] = fmaf(mine[i], cos, (is_interleaved ? other[i ^ 1] : other[i]) * (leads ? -sin : sin));
  }
  return Eight<TYPE>::of(turned);
}

DEVICE void append_chunk(const Params& p, const Token& token, int head, int chunk) {
  using Chunk = Eight<KV_TYPE>;
  const int row = p.cache_batch_idx ? p.cache_batch_idx[token.request] : token.request;
  const int slot = p.cache_seqlens[token.request] + token.place;
  const Token cached{page_of(p, row, slot, true), row_in_page(p, slot)};
  if (chunk < KEY_CHUNKS) {
    const char* const from = token.in(p.k, head, p.k_batch_stride, p.k_row_stride, p.k_head_stride);
    char* const to = cached.in(p.k_cache, head, p.k_cache_batch_stride, p.k_cache_row_stride, p.k_cache_head_stride);
    Chunk::at(to, chunk) = rotated<KV_TYPE>(p, from, chunk, token.request, token.place);
  } else {
    const char* const from = token.in(p.v, head, p.v_batch_stride, p.v_row_stride, p.v_head_stride);
    char* const to = cached.in(p.v_cache, head, p.v_cache_batch_stride, p.v_cache_row_stride, p.v_cache_head_stride);
    Chunk::at(to, chunk - KEY_CHUNKS) = Chunk::at(from, chunk - KEY_CHUNKS);
  }
}

DEVICE void rotate_query_chunk(const Params& p, const Token& token, int head, int chunk) {
  const char* const from = token.in(p.q, head, p.q_batch_stride, p.q_row_stride, p.q_head_stride);
  char* const to =
      token.in(p.rotated_q, head, p.rotated_q_batch_stride, p.rotated_q_row_stride, p.rotated_q_head_stride);
  Eight<Q_TYPE>::at(to, chunk) = rotated<Q_TYPE>(p, from, chunk, token.request, token.place * p.queries_advance);
}

extern "C" __global__ __launch_bounds__(THREADS) void append(const __grid_constant__ Params p) {
  pdl_wait();
  pdl_launch_dependents();
  if (const i64 request = i64(blockIdx.x) * THREADS + threadIdx.x; request < p.batch) {
    const int* const offsets = p.cu_seqlens_k_new;
    p.new_seqlens[request] = p.cache_seqlens[request] + (offsets ? offsets[request + 1] - offsets[request] : p.k_rows);
  }
  if (const u32 cta = blockIdx.x; cta < p.key_ctas) {
    const Token token = Token::find(p, p.cu_seqlens_k_new, p.k_rows, cta / p.ctas_per_key);
    const u32 item = cta % p.ctas_per_key * THREADS + threadIdx.x, head = item / (KEY_CHUNKS + VALUE_CHUNKS);
    if (token.place >= 0 && head < p.kv_heads) append_chunk(p, token, head, item % (KEY_CHUNKS + VALUE_CHUNKS));
  } else if (cta - p.key_ctas < p.query_ctas) {
    const Token token = Token::find(p, p.cu_seqlens_q, p.q_rows, (cta - p.key_ctas) / p.ctas_per_query);
    const u32 item = (cta - p.key_ctas) % p.ctas_per_query * THREADS + threadIdx.x, head = item / KEY_CHUNKS;
    if (token.place >= 0 && head < p.heads) rotate_query_chunk(p, token, head, item % KEY_CHUNKS);
  }
}
