// Arithmetic and conversions that C++ cannot ask for.
#pragma once

#include <cuda_fp16.h>

#include <type_traits>

#include "strided/arch/inline.cuh"

namespace strided::arch {

// It needs compute capability 8.0.
STRIDED_INLINE float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// To nearest, with ties to even. It needs compute capability 9.0.
STRIDED_INLINE uint32_t round_to_tf32(float value) {
  uint32_t rounded = 0;
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(value));
  return rounded;
}

// The top bit of this byte of `low` in all of the result's low half, and that of `high` in its high half.
STRIDED_INLINE uint32_t spread_signs(uint32_t low, uint32_t high, int byte) {
  uint32_t bits = 0;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bits) : "r"(low), "r"(high), "r"(0xcc88 + 0x1111 * byte));
  return bits;
}

// Two values of a half type in one word.
template <class T>
STRIDED_INLINE uint32_t round_pair(float high, float low) {
  uint32_t bits;
  if constexpr (std::is_same_v<T, __half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  }
  return bits;
}

}  // namespace strided::arch
