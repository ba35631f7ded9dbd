// The dmma route's tiles: their measures, the way from global memory to a staged k-tile, and the tensor cores' step.
#pragma once

#include "strided/arch/mma.cuh"
#include "strided/arch/numeric.cuh"
#include "strided/device/span.cuh"
#include "strided/gemm/epilogue.cuh"
#include "strided/gemm/routes/dmma/plan.h"

namespace strided::gemm::dmma {

template <class T>
using Real = std::conditional_t<std::is_same_v<T, float> || std::is_same_v<T, Complex<float>>, float, double>;
template <class T>
constexpr int kParts = kIsComplex<T> ? 2 : 1;

// A tile's measures, with its columns counted in elements.
template <class T, int kTile, bool kTf32>
struct Shape {
  using Sum = std::conditional_t<kTf32, float, double>;
  static constexpr Tile kGiven = tile_of(kTile, kTf32);
  static constexpr int P = kParts<T>, kRows = kGiven.rows, kColumns = kGiven.columns / P, kStages = kGiven.stages;
  static constexpr int kWarpsAcross = kGiven.warps_across, kWarpsDown = kThreads / 32 / kWarpsAcross;
  static constexpr int kRowStep = 16 * kWarpsDown, kColumnStep = 8 * kWarpsAcross / P;
  static constexpr int kDown = kRows / kRowStep, kAcross = kColumns / kColumnStep;
  static constexpr int kLeftBytes = k_tile_bytes(kRows, sizeof(Real<T>));
  static constexpr int kStageBytes = kLeftBytes + k_tile_bytes(kColumns, sizeof(Real<T>));
  // So few warps cannot hide each other's reads, so each reads a step ahead, in steps that its registers can hold.
  static constexpr bool kReadsAhead = kGiven.resident <= 2 && !kTf32;
  static constexpr int kStep = kReadsAhead ? 4 : 8, kSteps = kDepth / kStep;
};

// Where a row or a column starts in its operand and in the result.
struct Line {
  unsigned in, out;
};

// The distances in a staged k-tile.
template <class T>
constexpr int line_bytes(bool along_k) {
  return along_k ? kLinePitch * sizeof(Real<T>) : sizeof(T);
}
template <class T>
constexpr int term_bytes(bool along_k, int lines) {
  return (along_k ? 1 : term_pitch(lines, sizeof(Real<T>))) * sizeof(T);
}

template <class T>
struct Staging {
  bool along_k, wide;
  int to_next_line, to_next_term;

  Staging(const Layout& layout, int operand, int lines)
      : along_k(layout.along_columns[operand]),
        wide(layout.wide[operand]),
        to_next_line(line_bytes<T>(along_k)),
        to_next_term(term_bytes<T>(along_k, lines)) {}

  STRIDED_INLINE int place(int line, int term) const { return line * to_next_line + term * to_next_term; }
};

// Where a thread starts in a k-tile, and its steps, if the block lies along the sum or along the lines.
template <class T, int kLines, bool kAlongK, int V>
struct Walk {
  static constexpr int kBytes = V * sizeof(T), kTerms = kDepth / kParts<T>;
  static constexpr int kAbreast = kAlongK ? kTerms / V : std::min(kLines / V, 32);
  static constexpr int kLineStep = kAlongK ? kThreads / kAbreast : kAbreast * V;
  static constexpr int kTermStep = kAlongK ? kTerms : kThreads / kAbreast;
  static constexpr int kLineBytes = line_bytes<T>(kAlongK), kTermBytes = term_bytes<T>(kAlongK, kLines);
  const int line = kAlongK ? threadIdx.x / kAbreast : threadIdx.x % kAbreast * V;
  const int term = kAlongK ? threadIdx.x % kAbreast * V : threadIdx.x / kAbreast;
};

// A thread's part in staging k-tiles. Lines past the last are left as they are, since their sums are not stored.
// Clamping them would have lanes copy one address, and those wait for each other.
template <class T, int kLines>
struct Feed {
  const T* matrix;
  const Staging<T>& staging;
  int lines_left;
  unsigned offsets[kLines * kDepth / kParts<T> / kThreads];

  template <class Visit>
  STRIDED_INLINE void with_walk(Visit visit) const {
    constexpr int V = kPerVector<T>;
    if (V > 1 && staging.wide)
      return staging.along_k ? visit(Walk<T, kLines, true, V>{}) : visit(Walk<T, kLines, false, V>{});
    staging.along_k ? visit(Walk<T, kLines, true, 1>{}) : visit(Walk<T, kLines, false, 1>{});
  }

  STRIDED_INLINE Feed(const T* start, const Staging<T>& how, const Line* table, int lines)
      : matrix(start), staging(how), lines_left(lines), offsets{} {
    with_walk([&](auto w) {
      lines_left -= w.line;
#pragma unroll
      for (int line = 0; line < kLines; line += w.kLineStep)
        offsets[line / w.kLineStep] = table[(w.line + line) % kLines].in;
    });
  }

  // Each of a warp's first lanes gives the `offset` of one term. The k-tile's first `terms` are inside the sum.
  STRIDED_INLINE void stage(uint32_t k_tile, unsigned offset, int terms) const {
    with_walk([&](auto w) {
#pragma unroll
      for (int first = 0; first < w.kTerms; first += w.kTermStep) {
        const int term = first + w.term;
        const unsigned start = shuffle(offset, term);
        const uint32_t to = k_tile + term * w.kTermBytes + w.line * w.kLineBytes;
        const int room = w.kTermStep > w.kTerms && term >= w.kTerms ? 0 : lines_left;
#pragma unroll
        for (int line = 0; line < kLines; line += w.kLineStep) {
          const T* from = advance(matrix, start + offsets[line / w.kLineStep]);
          if (line < room)
            copy_or_zero<decltype(w)::kBytes>(to + line * w.kLineBytes, from, term < terms ? w.kBytes : 0);
        }
      }
    });
  }
};

// A real as the tensor cores take it, with its sign changed if `sign_bit` is set. They would truncate a float.
STRIDED_INLINE double as_factor(double value, int sign_bit = 0) {
  return __hiloint2double(__double2hiint(value) ^ sign_bit, __double2loint(value));
}

STRIDED_INLINE uint32_t as_factor(float value, int sign_bit = 0) { return round_to_tf32(value) ^ sign_bit; }

}  // namespace strided::gemm::dmma
