// Where a request's queries and keys lie, and which keys each query sees.
#pragma once
#include "ptx/memory.cuh"

// The first read of each 64 bytes of the parameters misses a cache. This has them all miss at once, and before the
// predecessor ends. The batch is never negative, but the compiler cannot know.
DEVICE void fetch_parameters(const Params& p) {
  u32 sum = 0;
  UNROLL for (int i = 0; i < sizeof(Params) / 4; i += 16) sum += reinterpret_cast<const u32*>(&p)[i];
  if (sum & p.batch >> 31) asm volatile("trap;");
}

struct Request {
  int q_start, q_length;
  int k_start, k_length;  // with pages, the start is a slot in the request's row of the page table

  // A request past the end of the batch is empty.
  DEVICE static Request read(const Params& p, int index) {
    const bool exists = index < p.batch;
    index = min(index, p.batch - 1);
    Request r{0, p.q_rows, 0, p.k_rows};
    if (p.cu_seqlens_q) {
      r.q_start = p.cu_seqlens_q[index];
      r.q_length = p.cu_seqlens_q[index + 1] - r.q_start;
    }
    if (p.cu_seqlens_k) {
      r.k_start = p.cu_seqlens_k[index];
      r.k_length = p.cu_seqlens_k[index + 1] - r.k_start;
    }
    if (p.seqused_q) r.q_length = p.seqused_q[index];
    if (p.seqused_k) r.k_length = p.seqused_k[index];
    if (p.cache_leftpad) {
      r.k_start += p.cache_leftpad[index];
      r.k_length -= p.cache_leftpad[index];
    }
    r.q_length = exists ? max(r.q_length, 0) : 0;
    r.k_length = max(r.k_length, 0);
    return r;
  }

  // As `read`, in one round trip: no load waits behind arithmetic on an earlier one. It takes more registers.
  DEVICE static Request read_at_once(const Params& p, int index) {
    const bool exists = index < p.batch;
    index = min(index, p.batch - 1);
    const auto entry = [&](const int* array, int offset, int otherwise) {
      return load_if(array, array + index + offset, otherwise);
    };
    const int q_start = entry(p.cu_seqlens_q, 0, 0), q_end = entry(p.cu_seqlens_q, 1, p.q_rows);
    const int k_start = entry(p.cu_seqlens_k, 0, 0), k_end = entry(p.cu_seqlens_k, 1, p.k_rows);
    const int q_used = entry(p.seqused_q, 0, 0), k_used = entry(p.seqused_k, 0, 0);
    const int padding = entry(p.cache_leftpad, 0, 0);
    const int q_length = p.seqused_q ? q_used : q_end - q_start, k_length = p.seqused_k ? k_used : k_end - k_start;
    return {q_start, exists ? max(q_length, 0) : 0, k_start + padding, max(k_length - padding, 0)};
  }

  // A query's position among the keys: the last query faces the last key. A tile's padding counts as the last query.
  DEVICE int position(int token) const { return min(token, q_length - 1) + k_length - q_length; }

  // Neither end ever falls as `token` rises. The range may be empty or reversed.
  DEVICE Range visible_keys(const Params& p, int token) const {
    const int at = position(token);
    if constexpr (MASK == Mask::full) return {0, k_length};
    if constexpr (MASK == Mask::causal) return {0, at + 1};
    // With no chunk, the quotient is 0. No key shares a chunk with a negative position.
    const int chunk_start = Divisor{u64(p.by_chunk)}.quotient(max(at, 0)) * p.chunk;
    const int chunk_end = !p.chunk ? k_length : at < 0 ? 0 : min(chunk_start + p.chunk, k_length);
    return {max(at - p.window_left, chunk_start), min(at + p.window_right + 1, chunk_end)};
  }

  // A server may have freed the pages before it, and left anything in their entries.
  DEVICE int first_seen_key(const Params& p) const { return visible_keys(p, 0).begin; }

  DEVICE Range keys_seen_by_any(const Params& p, Range tokens) const {
    return {visible_keys(p, tokens.begin).begin, visible_keys(p, tokens.end - 1).end};
  }
  DEVICE Range keys_seen_by_all(const Params& p, Range tokens) const {
    return {visible_keys(p, tokens.end - 1).begin, visible_keys(p, tokens.begin).end};
  }
};

// The request's row in an unpaged cache, or in the page table.
DEVICE int cache_row(const Params& p, int request) { return p.cache_batch_idx ? p.cache_batch_idx[request] : request; }
