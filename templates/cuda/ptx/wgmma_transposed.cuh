// The form of wgmma whose first operand is transposed too. wgmma.jinja defines it.
#pragma once
#include "ptx/wgmma.cuh"

// As wgmma_ss with 64 columns, but both operands are MN-major.
template <bool ADD> DEVICE void wgmma_ss_transposed(float* d, u64 a, u64 b);
