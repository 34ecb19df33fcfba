// Synchronous matrix products by one warp. See "Matrix Fragments for mma.m16n8k16" in the PTX manual.
#pragma once
#include "prelude.cuh"

// d (16 x 8) += a (16 x 16) b (16 x 8). Lane 4g + t holds rows g and g + 8 of a and d, column g of b, and columns 2t
// and 2t + 1 of d. Along K, it holds 2t and 2t + 1 in a[0], a[1] and b[0], and those 8 further on in
// a[2], a[3] and b[1].
template <Type TYPE> DEVICE void mma(float (&d)[4], const u32* a, const u32* b) {
#define MMA(type)                                                       \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type            \
      ".f32 "                                                           \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                  \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (TYPE == Type::bf16) MMA("bf16");
  else MMA("f16");
#undef MMA
}

// Transposes an 8 x 8 matrix of 16-bit numbers, two to a lane.
DEVICE u32 movmatrix_trans(u32 matrix) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
  return matrix;
}
