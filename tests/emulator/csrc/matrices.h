// The tensor cores, and the moves of their fragments. The layouts are those of the PTX manual.
#pragma once
#include "floats.h"
#include "memory.h"

constexpr int MOST_COLUMNS = 256, MOST_DEPTH = 32;

struct Factors {
  float a[16][MOST_DEPTH], b[MOST_DEPTH][MOST_COLUMNS];
};

inline void read_a_fragment(Factors& factors, Thread* warp, const int* slots, Type type) {
  for (int lane = 0; lane < WARP; lane++) {
    for (int i = 0; i < 8; i++) {
      factors.a[lane / 4 + i / 2 % 2 * 8][lane % 4 * 2 + i % 2 + i / 4 * 8] =
          value_of(warp[lane].r[slots[i / 2]] >> i % 2 * 16, type);
    }
  }
}

// d = a b, plus c unless that is null.
inline void multiply(const Factors& factors, int columns, int depth, Thread* warp, const int* d, const int* c) {
  for (int row = 0; row < 16; row++) {
    float sums[MOST_COLUMNS];
    std::fill_n(sums, columns, 0.f);
    for (int k = 0; k < depth; k++) {
      for (int column = 0; column < columns; column++) sums[column] += factors.a[row][k] * factors.b[k][column];
    }
    for (int column = 0; column < columns; column++) {
      u64* const r = warp[row % 8 * 4 + column % 8 / 2].r;
      const int i = column / 8 * 4 + row / 8 * 2 + column % 2;
      r[d[i]] = bit_cast<u32>(sums[column] + (c ? bit_cast<float>(r[c[i]]) : 0));
    }
  }
}

// Calls `put(row or column, depth, value)` for an operand that a descriptor points to.
template <class Put>
void read_described(Cta& cta, u64 descriptor, Type type, bool transposed, int first, int count, Put put) {
  const u32 start = (descriptor & 0x3fff) * 16, leading = (descriptor >> 16 & 0x3fff) * 16,
            stride = (descriptor >> 32 & 0x3fff) * 16;
  const u32 width = std::array{16, 128, 64, 32}[descriptor >> 62], bytes = type.bits / 8, in_chunk = 16 / bytes;
  require(width > 16, "operands without a swizzle are not emulated");
  for (int index = 0; index < count; index += transposed ? in_chunk : 1) {
    for (u32 k = 0; k < 32 / bytes; k += transposed ? 1 : in_chunk) {
      const u32 at = first + index;
      const u32 offset = transposed ? at * bytes / width * leading + at * bytes % width + k % 8 * width + k / 8 * stride
                                    : at / 8 * stride + at % 8 * width + k * bytes;
      const u8* const chunk = reinterpret_cast<u8*>(cta.at(swizzled(start + offset, width), 16));
      for (u32 i = 0; i < in_chunk; i++) {
        const u32 bits = bytes == 1 ? chunk[i] : chunk[2 * i] | chunk[2 * i + 1] << 8;
        put(index + transposed * i, k + !transposed * i, value_of(bits, type));
      }
    }
  }
}

// The product is made at once, so a kernel that touches its operands before the wait is not caught.
inline Step wgmma_step(const Opcode& op) {
  const Type type = op.types[1];
  const int columns = std::stoi(op.parts[4].substr(4)), rest = op.slots.size() - columns / 2;
  const bool a_in_registers = rest == 9;
  if (op.types[0].kind != Type::F32 || (rest != (type.bits == 8 ? 5 : 7) && !(a_in_registers && type.bits == 16)))
    return {};
  return {[=, slots = op.slots](Thread& t) {
            Factors factors;
            const int *const a = &slots[columns / 2], *const b = a + (a_in_registers ? 4 : 1);
            const bool transposes_b = type.bits == 16 && t.r[slots.back()];
            if (a_in_registers) read_a_fragment(factors, &t, a, type);
            else {
              read_described(*t.cta, t.r[*a], type, type.bits == 16 && t.r[b[4]], t.index % WARPGROUP / 2, 16,
                             [&](int row, int k, float value) { factors.a[row][k] = value; });
            }
            read_described(*t.cta, t.r[*b], type, transposes_b, 0, columns,
                           [&](int column, int k, float value) { factors.b[k][column] = value; });
            multiply(factors, columns, 256 / type.bits, &t, slots.data(), t.r[b[1]] ? slots.data() : nullptr);
          },
          true};
}

inline Step mma_step(const Opcode& op) {
  return {[type = op.types[1], slots = op.slots](Thread& t) {
            Factors factors;
            read_a_fragment(factors, &t, &slots[4], type);
            for (int lane = 0; lane < WARP; lane++) {
              for (int i = 0; i < 4; i++) {
                factors.b[lane % 4 * 2 + i % 2 + i / 2 * 8][lane / 4] =
                    value_of((&t)[lane].r[slots[8 + i / 2]] >> i % 2 * 16, type);
              }
            }
            multiply(factors, 8, 16, &t, &slots[0], &slots[10]);
          },
          true};
}

// Where element (row, column) of an 8 x 8 matrix lies in a warp's registers.
inline char* fragment_element(Thread* warp, int slot, int row, int column) {
  return reinterpret_cast<char*>(&warp[row * 4 + column / 2].r[slot]) + column % 2 * 2;
}

inline Step fragment_move(const Opcode& op) {
  const bool loads = op.name() == "ldmatrix";
  const int count = op.slots.size() - 2, base = op.slot(loads ? count : 0), offset = op.slot(loads ? count + 1 : 1);
  return {[=, slots = op.slots, transposes = op.has("trans")](Thread& t) {
            char* rows[WARP];
            for (int lane = 0; lane < 8 * count; lane++) rows[lane] = t.cta->at((&t)[lane].r[base] + t.r[offset], 16);
            for (int i = 0; i < 64 * count; i++) {
              const int row = i / 8 % 8, column = i % 8, slot = slots[i / 64 + (loads ? 0 : 2)];
              char* const held =
                  transposes ? fragment_element(&t, slot, column, row) : fragment_element(&t, slot, row, column);
              char* const stored = rows[i / 8] + 2 * column;
              std::memcpy(loads ? held : stored, loads ? stored : held, 2);
            }
          },
          true};
}

inline Step matrix_step(const Opcode& op) {
  if (op.starts("wgmma.mma_async.sync.aligned.m64")) return wgmma_step(op);
  if (op.starts("mma.sync.aligned.m16n8k16.row.col.f32")) return mma_step(op);
  if ((op.name() == "ldmatrix" || op.name() == "stmatrix") && op.has("m8n8")) return fragment_move(op);
  if (op.name() != "movmatrix") return {};
  return across_lanes(op.slot(0), op.slot(1), [](Thread&, int lane, u32* x) {
    const auto element = [&](int row) { return x[row * 4 + lane / 8] >> lane / 4 % 2 * 16 & 0xffff; };
    return element(lane % 4 * 2) | element(lane % 4 * 2 + 1) << 16;
  });
}
