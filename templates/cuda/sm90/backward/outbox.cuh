// A consumer's side of the buffers from which its writer copies to global memory.
#pragma once
#include "ptx/math.cuh"
#include "sm90/backward/shared.cuh"

class Outbox {
 public:
  DEVICE Outbox(Shared& shared, int consumer) : shared_(shared), consumer_(consumer) {}

  // An accumulator as it is, a chunk at a time.
  template <int COLUMNS> DEVICE void send_chunks(const float* sums) {
    send([&](OutBuffer& buffer) { store_fragment<smaller(COLUMNS, Chunk::SIDE) / 2>(buffer.chunk.at, sums); });
    if constexpr (COLUMNS > Chunk::SIDE) send_chunks<COLUMNS - Chunk::SIDE>(sums + Chunk::PER_THREAD);
  }

  // An accumulator times `factor`, as rows of 16-bit numbers.
  template <int COLUMNS> DEVICE void send_rounded(const float* sums, float factor) {
    const auto pair = [&](int i) { return pack<Q_TYPE>(sums[i] * factor, sums[i + 1] * factor); };
    send([&](OutBuffer& buffer) {
      UNROLL for (int i = 0; i < smaller(COLUMNS, OutBuffer::COLUMNS) / 2; i += 8) {
        stmatrix(matrix_address(buffer.rounded, i / 8), pair(i), pair(i + 2), pair(i + 4), pair(i + 6));
      }
    });
    if constexpr (COLUMNS > OutBuffer::COLUMNS) {
      send_rounded<COLUMNS - OutBuffer::COLUMNS>(sums + OutBuffer::COLUMNS / 2, factor);
    }
  }

 private:
  // The proxy fence is the writer's.
  template <class Fill> DEVICE void send(Fill fill) {
    Pipeline<OUT_STAGES>& pipe = shared_.out_pipes[consumer_];
    pipe.wait_empty(item_);
    fill(shared_.outs[consumer_][pipe.stage(item_)]);
    arrive_as_warp(pipe.full(item_++));
  }

  Shared& shared_;
  const int consumer_;
  u32 item_ = 0;
};
