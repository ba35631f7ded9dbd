// Floating numbers as integers that sort the same way, for reductions that would otherwise drop a NaN.
#pragma once

#include <limits>

#include "strided/reduce/record.h"

namespace strided::reduce {

// Flips the magnitude of a negative number's bits, which is its own inverse. With a sign of 1 or -1, a NaN becomes
// the greatest or the least key, and those turn back into NaNs. Key is int32_t for fp32 and int64_t for fp64.
template <class Key>
STRIDED_SHARED Key flip_key(Key bits, int nan_sign) {
  constexpr Key kMagnitude = std::numeric_limits<Key>::max();
  constexpr auto kInfinity = static_cast<Key>(sizeof(Key) == 4 ? 0x7f800000 : 0x7ff0000000000000);
  if (nan_sign != 0 && (bits & kMagnitude) > kInfinity) return nan_sign * kMagnitude;
  return bits < 0 ? bits ^ kMagnitude : bits;
}

}  // namespace strided::reduce
