// Where a request's queries and keys lie, and which keys each query sees.
#pragma once
#include "base.cuh"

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

  // A query's place among the keys: the last query faces the last key. A tile's padding counts as the last query.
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

  DEVICE Range keys_seen_by_any(const Params& p, Range tokens) const {
    return {visible_keys(p, tokens.begin).begin, visible_keys(p, tokens.end - 1).end};
  }
  DEVICE Range keys_seen_by_all(const Params& p, Range tokens) const {
    return {visible_keys(p, tokens.end - 1).begin, visible_keys(p, tokens.begin).end};
  }
};

// The request's row in an unpaged cache, or in the page table.
DEVICE int cache_row(const Params& p, int request) { return p.cache_batch_idx ? p.cache_batch_idx[request] : request; }
