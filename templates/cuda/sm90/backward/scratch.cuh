// What the three kernels of a backward pass hand each other. jitattn/families/sm90/backward_scratch.py places it.
#pragma once
#include "sm90/backward/tile.cuh"

// 64 x 64 floats as a warpgroup's accumulator holds them: thread t's elements from 4i on are `at[i][t]`.
struct Chunk {
  static constexpr int SIDE = 64, PER_THREAD = SIDE * SIDE / WARPGROUP;
  float4 at[PER_THREAD / 4][WARPGROUP];
};

// A block's chunks of dQ go row by row.
constexpr int DQ_CHUNKS_ACROSS = DQ_COLUMNS / Chunk::SIDE, DQ_CHUNKS = BLOCK_QUERIES / Chunk::SIDE * DQ_CHUNKS_ACROSS;
constexpr int DK_CHUNKS = ceil_div(HEAD_DIM, Chunk::SIDE), DV_CHUNKS = ceil_div(HEAD_DIM_V, Chunk::SIDE);

constexpr bool HOOKED = SCORE_MOD || MASK_MOD;

enum Statistic {
  LSE,          // in base 2; +inf for padding and for a row that sees no key, so that their P is 0
  MINUS_DELTA,  // dLSE - dot(dO, O)
  CEILING,      // only with hooks: see hooks.cuh
};

// Of one block of queries and one head.
struct alignas(16) RowStatistics {
  float values[CEILING + HOOKED][BLOCK_QUERIES];
  u16 sink_weights[BLOCK_QUERIES];  // bfloat16, and only with sinks: see sinks.cuh

  DEVICE float& at(Statistic statistic, int row) { return values[statistic][row]; }
  DEVICE const float& at(Statistic statistic, int row) const { return values[statistic][row]; }
};
struct QuerySums {
  Chunk dq[DQ_CHUNKS];
};
// For each consumer's chunks: 0, or one more than the index of the last tile that has announced its share of them.
struct Semaphores {
  u32 of[CONSUMERS];
};

// Of one group of keys and one part of the heads, where several parts share a KV head.
struct KeySums {
  Chunk dv[DV_CHUNKS], dk[DK_CHUNKS];
};

// Of one group of keys and one head, with a word for each thread of the consumer.
struct alignas(16) SinkSums {
  float of[WARPGROUP];
};

struct alignas(16) TileList {
  u32 claimed, count;
  DEVICE Tile* tiles() { return reinterpret_cast<Tile*>(this + 1); }
};

// Numbers the blocks of all requests. Each packed request gets one to spare, which saves a prefix sum.
template <int ROWS> struct BlockNumbers {
  const int* starts;
  int rows;  // of each request, if they are not packed

  DEVICE int first(int request) const {
    return starts ? starts[request] / ROWS + request : request * ceil_div(rows, ROWS);
  }

  // The only request to which the block can belong.
  DEVICE int request_of(int block, int batch) const {
    if (!starts) return block / ceil_div(rows, ROWS);
    int low = 0;
    for (int high = batch; high - low > 1;) {
      const int middle = (low + high) / 2;
      if (first(middle) <= block) low = middle;
      else high = middle;
    }
    return low;
  }
};

struct Scratch {
  const Params& p;

  DEVICE BlockNumbers<BLOCK_QUERIES> query_blocks() const { return {p.cu_seqlens_q, p.q_rows}; }
  DEVICE BlockNumbers<GROUP_KEYS> key_groups() const { return {p.cu_seqlens_k, p.k_rows}; }

  DEVICE TileList& list() const { return *at<TileList>(p.list_at); }
  DEVICE RowStatistics& statistics(int block, int head) const {
    return at<RowStatistics>(p.statistics_at)[block * p.heads + head];
  }
  DEVICE Semaphores& semaphores(int block, int head) const {
    return at<Semaphores>(p.semaphores_at)[block * p.heads + head];
  }
  DEVICE QuerySums& query_sums(int block, int head) const { return at<QuerySums>(0)[block * p.heads + head]; }
  DEVICE KeySums& key_sums(int group, int part) const { return at<KeySums>(p.key_sums_at)[group * p.parts + part]; }
  DEVICE SinkSums& sink_sums(int group, int head) const {
    return at<SinkSums>(p.sink_sums_at)[i64(head) * p.sink_groups + group];
  }

  template <class T> DEVICE T* at(i64 offset) const {
    return reinterpret_cast<T*>(static_cast<char*>(p.partials) + offset);
  }
};

// The rows that a number of `BlockNumbers` stands for.
struct LocatedBlock {
  Request request;
  int request_index, index;  // `index` counts the request's blocks
  int first_row, rows;       // from the start of the tensor, and up to the request's end; a spare block has no rows

  DEVICE static LocatedBlock of_queries(const Params& p, int number) {
    return of(p, Scratch{p}.query_blocks(), number, &Request::q_start, &Request::q_length);
  }
  DEVICE static LocatedBlock of_keys(const Params& p, int number) {
    return of(p, Scratch{p}.key_groups(), number, &Request::k_start, &Request::k_length);
  }

 private:
  template <int ROWS> DEVICE static LocatedBlock of(const Params& p, BlockNumbers<ROWS> numbers, int number,
                                                    int Request::* start, int Request::* length) {
    const int request_index = numbers.request_of(number, p.batch), index = number - numbers.first(request_index);
    const Request request = Request::read(p, request_index);
    const int rows = index < 0 ? 0 : max(request.*length - index * ROWS, 0);
    return {request, request_index, index, request.*start + index * ROWS, rows};
  }
};
