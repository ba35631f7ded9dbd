// An operand as Hopper's kernels address it. A warp runs alone on its scheduler there, so it counts every instruction.
#pragma once

#include "strided/arch/barrier.cuh"
#include "strided/device/index.cuh"
#include "strided/gemm/hopper/blocking.h"

namespace strided::gemm::hopper {

using Bits = uint16_t;

// A position in a group: its offset, and how many elements its run has from there on, which may be 0 or less.
struct Piece {
  int64_t offset;
  int valid;
};

// One group of up to kGroupRank axes, for one operand.
struct Track {
  int64_t strides[kGroupRank];
  Divisor32 run, middle;
  int size, runs;

  template <int N>
  Track(const Axes<N>& group, int64_t padded, int operand)
      : strides{first(group).stride[operand], first(rest(group)).stride[operand],
                first(rest(rest(group))).stride[operand]},
        run(padded),
        middle(first(rest(group)).size),
        size(static_cast<int>(first(group).size)),
        runs(static_cast<int>(count(rest(group)))) {}

  // The offset of the last element.
  int64_t last() const {
    return (size - 1) * strides[0] + (middle.value - 1) * strides[1] + (runs / middle.value - 1) * strides[2];
  }

  STRIDED_INLINE Piece at(unsigned position) const {
    const unsigned index = run.divmod(position);
    const int valid = size - static_cast<int>(position < runs ? index : run.value);
    const unsigned second = middle.divmod(position);
    return {index * strides[0] + second * strides[1] + position * strides[2], valid};
  }
};

struct View {
  Bits* data;
  const Bits* end;
  Track batch, groups[2];
  Side side;
  int pitch;             // between lines
  const Bits* near_end;  // the aligned vectors of a strip that starts no later than this stop short of the end

  template <int N>
  View(const void* base, const Axes<N>& items, const Track& rows, const Track& columns, int operand, Side how)
      : data(static_cast<Bits*>(const_cast<void*>(base))),
        end(data + reach(items, operand) + rows.last() + columns.last()),
        batch(items, first(items).size, operand),
        groups{rows, columns},
        side(how),
        pitch(static_cast<int>(groups[1 - how.along].strides[0])),
        near_end(end - std::min(end - data + 1, int64_t{kStrip} * pitch + 2 * kSide)) {}
};

STRIDED_INLINE int lane_index() { return threadIdx.x % 32; }
// The shuffle tells the compiler that a warp agrees on it.
STRIDED_INLINE int warp_index() { return __shfl_sync(kWholeWarp, threadIdx.x / 32, 0); }

// The swizzle is a function of the address, and repeats every 1024 bytes.
STRIDED_INLINE unsigned char* block_memory(int byte = 0) {
  extern __shared__ __align__(1024) unsigned char blocks[];
  return blocks + byte;
}

STRIDED_INLINE uint32_t block_address(int slot) { return shared_address(block_memory(slot * kBlockBytes)); }

template <Access kAccess>
using AccessConstant = std::integral_constant<Access, kAccess>;

// Calls `f` with a constant, for the accesses that threads both load and store by.
template <class F>
STRIDED_INLINE void with_access(Access access, F f) {
  if (access == Access::by8) return f(AccessConstant<Access::by8>{});
  if (access == Access::skewed) return f(AccessConstant<Access::skewed>{});
  if (access == Access::by4) return f(AccessConstant<Access::by4>{});
  f(AccessConstant<Access::by2>{});
}

}  // namespace strided::gemm::hopper
