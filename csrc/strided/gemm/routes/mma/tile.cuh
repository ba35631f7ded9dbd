// Tiles of 16-bit elements: moving them between global and shared memory, and feeding them to the tensor cores.
#pragma once

#include <tuple>

#include "strided/arch/mma.cuh"
#include "strided/device/span.cuh"
#include "strided/gemm/routes/mma/plan.h"

namespace strided::gemm::mma {

using Bits = uint16_t;

// How a tile lies in global memory. Its lines run along the axis that is nearer to contiguous.
struct Lines {
  int64_t line_stride, element_stride;
  int width;  // elements in the widest access that every line is aligned to: 8, 4, 2 or 1
  // Whole vectors pass the L1 cache by, unless so many blocks read them that they would queue at one slice of the L2.
  bool reread;
};

// Each thread keeps its place along the lines and steps across them.
template <int kLines, int kLength, int kThreads, int kWidth>
struct Share {
  static constexpr int kStep = kThreads * kWidth / kLength, kTurns = kLines / kStep;
  const int line = threadIdx.x / (kLength / kWidth), element = threadIdx.x % (kLength / kWidth) * kWidth;

  STRIDED_INLINE int slot(int turn) const { return (line + turn * kStep) * pitch_of(kLength) + element; }
  STRIDED_INLINE int64_t start(const Lines& g) const { return line * g.line_stride + element * g.element_stride; }
  // Whether this thread has a line on that turn, with `room` from the function below.
  static STRIDED_INLINE bool has(int turn, int room) { return turn * kStep < room; }
  STRIDED_INLINE int room(int lines, int length) const { return element < length ? lines - line : 0; }
};

template <class F>
STRIDED_INLINE void with_width(int width, F f) {
  if (width == 8) return f(std::integral_constant<int, 8>{});
  if (width == 1) return f(std::integral_constant<int, 1>{});
  if (width == 4) return f(std::integral_constant<int, 4>{});
  f(std::integral_constant<int, 2>{});
}

// Starts loading `lines` lines of `length` elements, and fills the rest of the tile with zeros.
template <int kLines, int kLength, int kThreads>
STRIDED_INLINE void load_tile(Bits* tile, const Bits* global, const Lines& g, int lines, int length) {
  with_width(g.width, [&](auto width) {
    using Mine = Share<kLines, kLength, kThreads, width()>;
    const Mine mine;
    const int room = mine.room(lines, length);
    const Bits* from = global + mine.start(g);
    const int64_t step = Mine::kStep * g.line_stride;
    if constexpr (width() == 1) {
      // The asynchronous copy takes no less than 4 bytes.
      constexpr int kInFlight = 16;
#pragma unroll
      for (int first = 0; first < Mine::kTurns; first += kInFlight) {
        Bits values[kInFlight];
#pragma unroll
        for (int u = 0; u < kInFlight; ++u, from += step) values[u] = Mine::has(first + u, room) ? __ldg(from) : 0;
#pragma unroll
        for (int u = 0; u < kInFlight; ++u) tile[mine.slot(first + u)] = values[u];
      }
    } else {
      const int bytes = 2 * min(int{width()}, length - mine.element);
      if (length % width() == 0 && !(width() == 8 && g.reread)) {
#pragma unroll
        for (int turn = 0; turn < Mine::kTurns; ++turn, from += step)
          copy_whole_if<2 * width()>(Mine::has(turn, room), __cvta_generic_to_shared(tile + mine.slot(turn)), from);
        return;
      }
#pragma unroll
      for (int turn = 0; turn < Mine::kTurns; ++turn, from += step) {
        const auto to = static_cast<uint32_t>(__cvta_generic_to_shared(tile + mine.slot(turn)));
        const int size = Mine::has(turn, room) ? bytes : 0;
        const Bits* source = size != 0 ? from : global;
        if (width() == 8 && !g.reread) {
          stream_or_zero(to, source, size);
        } else {
          copy_or_zero<2 * width()>(to, source, size);
        }
      }
    }
  });
}

// `length` is a multiple of the width.
template <int kLines, int kLength, int kThreads>
STRIDED_INLINE void store_tile(Bits* global, const Bits* tile, const Lines& g, int lines, int length) {
  with_width(g.width, [&](auto width) {
    using Mine = Share<kLines, kLength, kThreads, width()>;
    // The compiler may split a store of an array of Bits.
    using Piece = std::tuple_element_t<log2_of(width()), std::tuple<Bits, uint32_t, uint2, uint4>>;
    const Mine mine;
    const int room = mine.room(lines, length);
    Bits* to = global + mine.start(g);
    const int64_t step = Mine::kStep * g.line_stride;
#pragma unroll
    for (int turn = 0; turn < Mine::kTurns; ++turn, to += step) {
      if (Mine::has(turn, room))
        *reinterpret_cast<Piece*>(to) = *reinterpret_cast<const Piece*>(tile + mine.slot(turn));
    }
  });
}

// Loads the 16x16 block at (outer, k) as four 8x8 fragments. Bit 0 of a fragment's number selects the second half
// of k if kKFirst and of the outer axis if not, and bit 1 that of the other axis.
template <bool kAlongK, bool kKFirst, int kPitch>
STRIDED_INLINE void load_fragments(uint32_t (&f)[4], const Bits* tile, int outer, int k) {
  const int lane = threadIdx.x % 32;
  outer += (kKFirst ? lane / 16 : lane / 8 % 2) * 8;
  k += (kKFirst ? lane / 8 % 2 : lane / 16) * 8;
  const Bits* line = kAlongK ? tile + (outer + lane % 8) * kPitch + k : tile + (k + lane % 8) * kPitch + outer;
  const auto from = static_cast<uint32_t>(__cvta_generic_to_shared(line));
  load_matrices<!kAlongK>(f, from);
}

}  // namespace strided::gemm::mma
