// Writing a warp's sums: one strip of the result's lines, one or more blocks long.
#pragma once

#include "strided/arch/mma.cuh"
#include "strided/arch/numeric.cuh"
#include "strided/arch/tma.cuh"
#include "strided/device/span.cuh"
#include "strided/device/unaligned.cuh"
#include "strided/gemm/hopper/view.cuh"

namespace strided::gemm::hopper {

// Returns when TMA has read what this warp staged. A warp calls it before it ends.
STRIDED_INLINE void wait_for_spans() {
  wait_for_bulk_reads();
  __syncwarp();
}

// Where a warp's sums belong, in a view whose lines run along its second group.
struct Patch {
  const View& view;
  Piece lines;

  STRIDED_INLINE Patch(const View& result, int64_t base, int first_line)
      : view(result), lines(result.groups[0].at(first_line)) {
    lines.offset += base;
  }

  STRIDED_INLINE bool is_empty() const { return lines.valid <= 0; }

  // Calls visit(pair of sums, how many of them the result has, line's offset, column's offset) for this thread's pairs.
  template <int kSums, class Visit>
  STRIDED_INLINE void for_each_pair(float (&sums)[kSums], int first_column, Visit visit) const {
    const Piece mine = view.groups[1].at(first_column + 8 * lane_index());
    const int line = lane_index() / 4, column = lane_index() % 4 * 2;
#pragma unroll
    for (int j = 0; j < kSums / 4; ++j) {
      const int64_t offset = shuffle(mine.offset, j) + column * view.groups[1].strides[0];
      const int valid = shuffle(mine.valid, j) - column;
#pragma unroll
      for (int i = 0; i < 2; ++i)
        visit(sums + 4 * j + 2 * i, line + 8 * i < lines.valid ? valid : 0,
              lines.offset + int64_t{line + 8 * i} * view.pitch, offset);
    }
  }

  // Partial sums, in a view of dense fp32 scratch.
  template <int kSums>
  STRIDED_INLINE void store_wide(float (&sums)[kSums], int first_column) const {
    const bool pairs = view.side.access >= Access::by2 && view.side.access <= Access::by8;
    for_each_pair(sums, first_column, [&](const float* pair, int valid, int64_t line, int64_t column) {
      float* to = reinterpret_cast<float*>(view.data) + line + column;
      if (valid > 0 && pairs) *reinterpret_cast<float2*>(to) = {pair[0], pair[1]};
      if (valid > 0 && !pairs) to[0] = pair[0];
      if (valid > 1 && !pairs) to[view.groups[1].strides[0]] = pair[1];
    });
  }

  // Rounds the sums and writes them by lines, through this warp's own staging_bytes() of shared memory.
  template <class T, int kSums>
  STRIDED_INLINE void store(const float (&sums)[kSums], int first_column, float alpha, unsigned char* memory) const {
    constexpr int kColumns = 2 * kSums;
    Bits* staged = reinterpret_cast<Bits*>(memory);
    const auto pair = [&](int i) { return round_pair<T>(alpha * sums[i + 1], alpha * sums[i]); };
    wait_for_spans();
    if (view.side.access == Access::spans) return write_span<kColumns>(staged, first_column, pair);
    const uint32_t to = shared_address(staged + lane_index() % 16 * (kColumns + 8) + lane_index() / 16 * 8);
#pragma unroll
    for (int i = 0; i < kSums; i += 8) {
      store_matrices(to + 4 * i, {pair(i), pair(i + 2), pair(i + 4), pair(i + 6)});
    }
    __syncwarp();
    if (view.side.access == Access::single) return write<kColumns, Bits>(staged, first_column);
    with_access(view.side.access, [&](auto access) {
      if constexpr (access() == Access::skewed) write_skewed<kColumns>(staged, first_column);
      if constexpr (access() == Access::by8) write<kColumns, uint4>(staged, first_column);
      if constexpr (access() == Access::by4) write<kColumns, uint2>(staged, first_column);
      if constexpr (access() == Access::by2) write<kColumns, uint32_t>(staged, first_column);
    });
  }

 private:
  // Stages the lines end to end, as misaligned as they are in the result. TMA writes the whole vectors.
  template <int kColumns, class Pair>
  STRIDED_INLINE void write_span(Bits* staged, int first_column, Pair pair) const {
    const int length = view.pitch, elements = min(lines.valid, kStrip) * length, lane = lane_index();
    Bits* to = view.data + lines.offset + view.groups[1].at(first_column).offset;
    const int skew = skew_of(to), room = length - lane % 4 * 2;
    staged += skew;
    const auto stage = [&](auto put) {
      Bits* first = staged + lane / 4 * length + lane % 4 * 2;
#pragma unroll
      for (int column = 0; column < kColumns; column += 8) {
        put(first + column, pair(column / 2), room - column);
        put(first + 8 * length + column, pair(column / 2 + 2), room - column);
      }
    };
    if ((skew | length) % 2 == 0) {
      stage([](Bits* at, uint32_t bits, int valid) {
        if (valid > 0) *reinterpret_cast<uint32_t*>(at) = bits;
      });
    } else {
      stage([](Bits* at, uint32_t bits, int valid) {
        if (valid > 0) at[0] = bits;
        if (valid > 1) at[1] = bits >> 16;
      });
    }
    fence_async();
    __syncwarp();
    const int head = -skew & 7, body = max(elements - head, 0) & ~7;
    if (lane == 0 && body > 0) store_bulk(to + head, shared_address(staged + head), 2 * body);
    if (const int edge = lane < head ? lane : body + lane; edge < elements) to[edge] = staged[edge];
  }

  template <int kColumns, class Word>
  STRIDED_INLINE void write(const Bits* staged, int first_column) const {
    constexpr int kWidth = sizeof(Word) / 2, kLanes = kColumns / kWidth > 16 ? 32 : kColumns / kWidth,
                  kStep = 32 / kLanes;
    constexpr int kInFlight = 16 / sizeof(Word) < 2 ? 4 : 8, kLines = std::min(kStrip, kInFlight * kStep);
    const int line = lane_index() / kLanes;
#pragma unroll 1
    for (int column = lane_index() % kLanes * kWidth; column < kColumns; column += kLanes * kWidth) {
      const Piece piece = view.groups[1].at(first_column + column);
      if (piece.valid <= 0) continue;
      Bits* to = view.data + lines.offset + piece.offset;
#pragma unroll
      for (int first = 0; first < kStrip; first += kLines) {
        Word words[kLines / kStep];
#pragma unroll
        for (int i = 0; i < kLines; i += kStep)
          words[i / kStep] = *reinterpret_cast<const Word*>(staged + (first + line + i) * (kColumns + 8) + column);
#pragma unroll
        for (int i = first; i < first + kLines; i += kStep) {
          if (line + i < lines.valid)
            *reinterpret_cast<Word*>(to + int64_t{line + i} * view.pitch) = words[(i - first) / kStep];
        }
      }
    }
  }

  // Aligned vectors, and single elements before the first and after the last.
  template <int kColumns>
  STRIDED_INLINE void write_skewed(const Bits* staged, int first_column) const {
    constexpr int kLanes = kColumns > 128 ? 32 : kColumns / 8;
    const int lane = lane_index() % kLanes, length = min(kColumns, view.groups[1].size - first_column);
#pragma unroll 4
    for (int line = lane_index() / kLanes; line < kStrip; line += 32 / kLanes) {
      const int valid = line < lines.valid ? length : 0;
      Bits* to = view.data + lines.offset + first_column + int64_t{line} * view.pitch;
      const Bits* from = staged + line * (kColumns + 8);
      const int head = -skew_of(to) & 7;
      const int tail = head + (max(valid - head, 0) & ~7);
      const uint4* vectors = reinterpret_cast<const uint4*>(from) + min(lane, kColumns / 8 - 1);
      const uint4 shifted = shift_bytes(vectors[0], vectors[1], 2 * head);
      if (head + 8 * lane < tail) reinterpret_cast<uint4*>(to + head)[lane] = shifted;
#pragma unroll
      for (int first = 0; first < 16; first += kLanes) {
        const int i = first + lane, edge = i < head ? i : tail + i - head;
        if (edge < valid) to[edge] = from[edge];
      }
    }
  }
};

}  // namespace strided::gemm::hopper
