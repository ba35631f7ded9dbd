// Loading blocks into shared memory, swizzled as wgmma reads them. Each warp of a warpgroup takes a strip of the
// lines, and fills what the operand lacks with zeros.
#pragma once

#include "strided/device/span.cuh"
#include "strided/device/unaligned.cuh"
#include "strided/gemm/hopper/view.cuh"

namespace strided::gemm::hopper {

STRIDED_INLINE int swizzled(int line, int byte) { return line * kLineBytes + (byte ^ line % 8 * kVectorBytes); }

// A block's place in shared memory, and that of its part of the side area.
struct Slot {
  int block, side;

  STRIDED_INLINE Slot operator+(int n) const { return {block + n, side + n}; }
};

// One warp's strip of an operand's blocks.
template <Access kAccess>
struct Strip {
  static constexpr bool kSkewed = kAccess == Access::skewed;
  static constexpr int kWidth = kSkewed ? 8 : static_cast<int>(kAccess), kLanes = kSide / kWidth, kStep = 32 / kLanes;

  const Bits *end, *near_end;
  int first_line, pitch, side_area;
  bool along_second;

  STRIDED_INLINE Strip(const View& view, const Memory& memory, int warp)
      : end(view.end),
        near_end(view.near_end),
        first_line(warp % 4 * kStrip),
        pitch(view.pitch),
        side_area(memory.side_area),
        along_second(view.side.along == 1) {}

  // This thread's place within a block, in the view's first or second group.
  STRIDED_INLINE int place(int group) const {
    return along_second != (group == 1) ? first_line : kSkewed ? 0 : lane_index() % kLanes * kWidth;
  }

  // Starts loading the block in which this thread's place is at these pieces of the two groups.
  STRIDED_INLINE void load(Slot slot, const Bits* base, Piece first, Piece second) const {
    const Bits* from = base + first.offset + second.offset;
    const int lines = along_second ? first.valid : second.valid, length = along_second ? second.valid : first.valid;
    const int line = lane_index() / kLanes, byte = lane_index() % kLanes * 2 * kWidth;
    const uint32_t strip = block_address(slot.block) + first_line * kLineBytes;
    // Lines that are eight apart have the same swizzle.
    const auto to = [&](int i) { return strip + swizzled(line + i % 8, byte) + i / 8 * 8 * kLineBytes; };
    if constexpr (kSkewed) {
      if (from > near_end && lines > 0 && length > 0 &&
          advance(from, pitch, min(lines, kStrip) - 1) + min(length, kSide) + 8 > end)
        return load_last(slot, from, lines, length);
      // Nine aligned vectors hold a line. The last goes to the side area, with the skew.
      const auto fetch = [&](auto copy) {
#pragma unroll
        for (int i = 0; i < 8; i += kStep) {
          const Bits* start = advance(from, pitch, line + i) + byte / 2;
          const int skew = skew_of(start);
          copy(to(i), aligned_before(start), line + i, byte / 2 - skew);
          copy(to(i + 8), advance(aligned_before(start), pitch, 8), line + i + 8, byte / 2 - skew);
        }
        if (const int i = lane_index(); i < kStrip) {
          const Bits* start = advance(from, pitch, i) + kSide;
          skews(slot)[i] = 2 * skew_of(start);
          copy(shared_address(overflow(slot) + i), aligned_before(start), i, kSide - skew_of(start));
        }
      };
      if (length >= kSide)
        return fetch(
            [&](uint32_t at, const Bits* vector, int i, int) { copy_whole_if<kVectorBytes>(i < lines, at, vector); });
      fetch([&](uint32_t at, const Bits* vector, int i, int place) {
        copy_padded<kVectorBytes>(at, vector, i < lines && length > 0 ? 2 * max(0, min(length - place, kWidth)) : 0);
      });
    } else {
      const int left = length > 0 ? lines - line : 0;
      from = advance(from, pitch, line);
      if (length > 0 && length < kWidth) {
#pragma unroll 1
        for (int i = 0; i < kStrip; i += kStep)
          copy_padded<2 * kWidth>(to(i), advance(from, pitch, i), i < left ? 2 * length : 0);
        return;
      }
#pragma unroll
      for (int i = 0; i < kStrip; i += kStep) copy_whole_if<2 * kWidth>(i < left, to(i), advance(from, pitch, i));
    }
  }

  // Shifts skewed lines into place, once the whole warp's copies have landed.
  STRIDED_INLINE void settle(Slot slot) const {
    static_assert(kSkewed);
    const int line = lane_index() / 8, vector = lane_index() % 8, next_step = vector == 7 ? 8 : kLineBytes / 2;
    const auto at = [&](int i, int index) {
      return reinterpret_cast<uint4*>(
          block_memory(slot.block * kBlockBytes + first_line * kLineBytes + swizzled(line + i, index * kVectorBytes)));
    };
    uint4 values[2][2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint4 *own = at(4 * i, vector), *next = vector == 7 ? overflow(slot) + line + 4 * i : at(4 * i, vector + 1);
      const int skew = skews(slot)[line + 4 * i];
      values[i][0] = shift_bytes(own[0], next[0], skew);
      values[i][1] = shift_bytes(own[kLineBytes / 2], next[next_step], skew);
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4; ++i) at(i / 2 * 4, vector)[i % 2 * kLineBytes / 2] = values[i / 2][i % 2];
  }

 private:
  static STRIDED_INLINE const Bits* aligned_before(const Bits* at) {
    return reinterpret_cast<const Bits*>(reinterpret_cast<uintptr_t>(at) & ~uintptr_t{kVectorBytes - 1});
  }

  // An aligned vector might pass the operand's end here, so the elements go straight into place, with no skew.
  STRIDED_INLINE void load_last(Slot slot, const Bits* from, int lines, int length) const {
#pragma unroll 8
    for (int e = lane_index(); e < kStrip * kSide; e += 32) {
      const int line = e / kSide, i = e % kSide;
      *reinterpret_cast<Bits*>(block_memory(slot.block * kBlockBytes + swizzled(first_line + line, 2 * i))) =
          line < lines && i < length ? __ldg(from + int64_t{line} * pitch + i) : 0;
    }
    if (lane_index() < kStrip) skews(slot)[lane_index()] = 0;
  }

  STRIDED_INLINE uint4* overflow(Slot slot) const {
    return reinterpret_cast<uint4*>(block_memory(side_area + slot.side * kSideAreaBytes)) + first_line;
  }
  STRIDED_INLINE uint8_t* skews(Slot slot) const {
    return block_memory(side_area + slot.side * kSideAreaBytes + kSide * kVectorBytes + first_line);
  }
};

}  // namespace strided::gemm::hopper
