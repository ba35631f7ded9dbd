// The elements that a thread takes in at once.
#pragma once

#include "strided/device/scalar.cuh"
#include "strided/reduce/plan.h"

namespace strided::reduce {

template <class T>
using Group = T[kGroup];

template <class T>
STRIDED_INLINE uint8_t nan_bits(const Group<T>& values) {
  unsigned bits = 0;
#pragma unroll
  for (int i = 0; i < kGroup; ++i) bits |= is_nan(widen(values[i])) ? 1U << i : 0;
  return bits;
}

template <class Op, class T>
STRIDED_INLINE void load_padded(const Op& op, Group<T>& values, const T* from, int valid, int step = 1) {
  values[0] = from[0];
#pragma unroll
  for (int i = 1; i < kGroup; ++i) values[i] = i < valid ? from[i * step] : op.pad(values[0]);
}

}  // namespace strided::reduce
