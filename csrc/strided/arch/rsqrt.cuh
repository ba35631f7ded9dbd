// The hardware's reciprocal square root.
#pragma once

#include "strided/arch/inline.cuh"

namespace strided::arch {

// To 22 bits, for a normal x. rsqrtf takes three more instructions, for subnormal numbers.
STRIDED_INLINE float rsqrt_of_normal(float x) {
  float result;
  asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

}  // namespace strided::arch
