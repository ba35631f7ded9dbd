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

// Reads a vector from each of N addresses, through the aligned vectors that hold it, unless those pass `end`.
template <class T, int N, class Address>
STRIDED_INLINE void load_skewed(T (&values)[N][kPerVector<T>], Address address, const char* end) {
  uint4 low[N], high[N];
  unsigned shifts[N];
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const T* from = address(i);
    shifts[i] = reinterpret_cast<uintptr_t>(from) % kVectorBytes;
    const auto* aligned = reinterpret_cast<const uint4*>(reinterpret_cast<const char*>(from) - shifts[i]);
    const bool inside = reinterpret_cast<const char*>(aligned + 2) <= end;
    low[i] = aligned[0];
    high[i] = aligned[inside ? 1 : 0];
    if (!inside) shifts[i] |= kVectorBytes;
  }
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const uint4 shifted = shift_bytes(low[i], high[i], shifts[i]);
    memcpy(values[i], &shifted, kVectorBytes);
    if (shifts[i] < kVectorBytes) continue;
#pragma unroll
    for (int v = 0; v < kPerVector<T>; ++v) values[i][v] = address(i)[v];
  }
}

}  // namespace strided
