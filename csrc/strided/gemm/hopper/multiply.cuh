// The main loop's step on Hopper: a warpgroup multiplies blocks that lie in shared memory.
#pragma once

#include "strided/arch/wgmma.cuh"
#include "strided/device/scalar.cuh"
#include "strided/gemm/hopper/blocking.h"

namespace strided::gemm::hopper {

// A thread's share of 64 rows by kBlocks * 64 columns: each warp has 16 rows, laid out as mma.sync lays them.
// A kernel must initialise them, even though its first product replaces them. Otherwise ptxas 12.6 and 12.8 serialise
// all of its wgmma instructions (C7515).
template <int kBlocks>
using Sums = float[32 * kBlocks];

// Describes one of the four sets of 16 terms in a factor's blocks, whose lines run along the sum or `across` it. The
// fields are the start, the distance between blocks, that between sets of eight lines, and the 128-byte swizzle.
STRIDED_INLINE uint64_t descriptor(uint32_t address, bool across, int set) {
  const uint32_t start = (address >> 4) + set * (across ? kLineBytes : 2);
  return uint64_t{1 << 30 | 8 * kLineBytes >> 4} << 32 | ((kBlockBytes >> 4 << 16) + start);
}

// Calls `f` with both flags as constants, which is how the instruction takes them.
template <class F>
STRIDED_INLINE void with_flags(bool a, bool b, F f) {
  if (a) return b ? f(std::true_type{}, std::true_type{}) : f(std::true_type{}, std::false_type{});
  b ? f(std::false_type{}, std::true_type{}) : f(std::false_type{}, std::false_type{});
}

// Starts adding the product over 64 terms to the sums, or replacing them with it.
template <class T, bool kAAcross, bool kBAcross, int kSums>
STRIDED_INLINE void start_product(float (&sums)[kSums], uint32_t a, uint32_t b, bool accumulate) {
  // One instruction for four blocks would need more registers than a kernel of four warpgroups is compiled for.
  constexpr int kEach = kSums == 128 ? 64 : kSums;
  begin_products();
#pragma unroll
  for (int i = 0; i < kSide / 16; ++i) {
#pragma unroll
    for (int first = 0; first < kSums; first += kEach) {
      warpgroup_multiply<T, kAAcross, kBAcross, kEach>(sums + first, descriptor(a, kAAcross, i),
                                                       descriptor(b + first / 32 * kBlockBytes, kBAcross, i),
                                                       accumulate || i > 0);
    }
  }
  commit_products();
}

}  // namespace strided::gemm::hopper
