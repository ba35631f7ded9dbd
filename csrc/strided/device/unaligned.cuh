// 16-byte reads that start anywhere.
#pragma once

#include "strided/device/scalar.cuh"

namespace strided {

// Bytes [shift, shift + 16) of two consecutive vectors. Selects, not indexing, keep them in registers.
STRIDED_INLINE uint4 shift_bytes(uint4 low, uint4 high, unsigned shift) {
  uint32_t w[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int i = 0; i < 6; ++i) w[i] = shift & 8 ? w[i + 2] : w[i];
#pragma unroll
  for (int i = 0; i < 5; ++i) w[i] = shift & 4 ? w[i + 1] : w[i];
  const unsigned bits = shift % 4 * 8;
  return {__funnelshift_r(w[0], w[1], bits), __funnelshift_r(w[1], w[2], bits), __funnelshift_r(w[2], w[3], bits),
          __funnelshift_r(w[3], w[4], bits)};
}

}  // namespace strided
