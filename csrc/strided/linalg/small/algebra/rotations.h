// Plane rotations: Givens's, which clears an element of a vector, and Jacobi's, which diagonalises a 2x2 matrix.
#pragma once

#include "strided/linalg/small/algebra/matrix.h"

#ifdef __CUDACC__
#include "strided/arch/rsqrt.cuh"
#endif

namespace strided::small {

// The gap between 1 and the next number.
template <class R>
constexpr R kEpsilon = sizeof(R) == 4 ? static_cast<R>(FLT_EPSILON) : static_cast<R>(DBL_EPSILON);

// For a normal x, to within two units in the last place.
template <class R>
STRIDED_PORTABLE R rough_inverse_sqrt(R x) {
#ifdef __CUDACC__
  if constexpr (sizeof(R) == 8) {
    return rsqrt(x);
  } else {
    return arch::rsqrt_of_normal(x);
  }
#else
  return 1 / std::sqrt(x);
#endif
}

// To within one.
template <class R>
STRIDED_PORTABLE R inverse_sqrt(R x) {
  const R estimate = rough_inverse_sqrt(x);
  return sizeof(R) == 8 ? estimate : estimate + R{0.5} * estimate * (1 - x * estimate * estimate);
}

// a b + c with one rounding. A host may have no instruction for it, so there fp32 goes through fp64.
template <class R>
STRIDED_PORTABLE R fused_multiply_add(R a, R b, R c) {
#ifndef __CUDACC__
  if constexpr (sizeof(R) == 4) return static_cast<R>(double{a} * b + c);
#endif
  return std::fma(a, b, c);
}

// It takes (x, y) to (c x + s y, c y - s x).
template <class R>
struct alignas(2 * sizeof(R)) Givens {
  R c, s;
};

// The rotation that takes (x, y) to (length, 0), for elements of a normalised matrix. To keep their squares from
// vanishing, x is moved by less than anything that deflation notices. A test would take as long as all the rest.
template <class R>
STRIDED_PORTABLE Givens<R> givens(R x, R y, R& length) {
  x += std::copysign(power_of_two<R>(-Format<R>::kBias * 2 / 5), x);
  const R squares = x * x + y * y;
  // The rotation itself is brought to unit length, because a bias in that would add up over a vector's many rotations.
  const R inverse = rough_inverse_sqrt(squares), c = x * inverse, s = y * inverse;
  const R shortfall = fused_multiply_add(-c, c, fused_multiply_add(-s, s, R{1}));
  const Givens<R> rotation{c + c / 2 * shortfall, s + s / 2 * shortfall};
  length = rotation.c * x + rotation.s * y;
  return rotation;
}

// Column j of a matrix's tiles, while a sweep rotates rows k and k + 1 for each k from `first` up to `last`. The row
// that is carried from one rotation to the next stays in registers. An idle column touches no memory.
template <class T>
class SweptColumn {
 public:
  STRIDED_PORTABLE SweptColumn(const SharedMatrix<T>& x, int j, int first, int last, bool idle)
      : at_(&x.row(first, j)), pitch_bytes_(x.pitch * static_cast<int>(sizeof(T))), last_(last), idle_(idle) {
    below_ = after(at_, first);
    if (!idle) upper_ = *at_, lower_ = *below_;
  }

  STRIDED_PORTABLE void rotate(int k, Givens<Real<T>> rotation) {
    Row done;
    STRIDED_UNROLL
    for (int c = 0; c < SharedMatrix<T>::kTile; ++c) {
      done.at[c] = upper_.at[c] * rotation.c + lower_.at[c] * rotation.s;
      upper_.at[c] = lower_.at[c] * rotation.c - upper_.at[c] * rotation.s;
    }
    Row* const next = after(below_, k + 1);
    if (!idle_ & (k + 1 < last_)) lower_ = *next;
    if (!idle_) *at_ = done;
    at_ = below_, below_ = next;
  }

  STRIDED_PORTABLE void finish() const {
    if (!idle_) *at_ = upper_;
  }

 private:
  using Row = typename SharedMatrix<T>::Row;

  STRIDED_PORTABLE Row* after(Row* row, int k) const {
    const bool skews = ((k + 1) & ((1 << kSkewShift) - 1)) == 0;
    return reinterpret_cast<Row*>(reinterpret_cast<char*>(row) + (pitch_bytes_ + (skews ? kSkewBytes : 0)));
  }

  Row *at_, *below_;
  int pitch_bytes_, last_;
  bool idle_;
  Row upper_{}, lower_{};
};

// A whole sweep on one column, from rotations that were kept.
template <class T>
STRIDED_PORTABLE void rotate_rows(const SharedMatrix<T>& x, int j, const Givens<Real<T>>* rotations, int first,
                                  int last) {
  if (first >= last) return;
  SweptColumn<T> column(x, j, first, last, false);
  auto rotation = rotations[first];
  STRIDED_ROLLED
  for (int k = first; k < last; ++k) {
    // This load goes before the step's store, which the compiler would not move it past.
    const auto next = rotations[lesser(k + 1, last - 1)];
    column.rotate(k, rotation);
    rotation = next;
  }
  column.finish();
}

// Takes the Hermitian matrix [[a, g], [conj(g), b]] to diag(a - shift, b + shift).
template <class T>
struct Jacobi {
  using R = Real<T>;

  // |g|^2 has to exceed this, which keeps every step below within the range of fp32.
  static constexpr R kLeastSquare = kEpsilon<R> * kEpsilon<R> * kEpsilon<R> * kEpsilon<R>;

  R c, shift;
  T s;

  STRIDED_PORTABLE Jacobi(R a, R b, T g) {
    const R half_gap = (b - a) / 2, square = abs_squared(g), sum = half_gap * half_gap + square;
    const R divisor = half_gap + std::copysign(sum * inverse_sqrt(sum), half_gap);
    const R scale = std::copysign(inverse_sqrt(divisor * divisor + square), divisor);
    c = divisor * scale;
    s = g * scale;
    shift = square * reciprocal(divisor);
  }

  // On two elements of a column.
  STRIDED_PORTABLE void apply(T& upper, T& lower) const {
    const T first = upper * c - s * lower;
    lower = lower * c + conj(s) * upper;
    upper = first;
  }

  template <int N>
  STRIDED_PORTABLE void apply(Tile<T, N, N>& x, int upper, int lower) const {
    STRIDED_UNROLL
    for (int j = 0; j < N; ++j) apply(x.at[upper][j], x.at[lower][j]);
  }
};

// Calls rotate(p, q, sweep) on every p < q in turn, until a whole sweep returns false. False if that never happens.
template <int N, class Rotate>
STRIDED_PORTABLE bool sweep_pairs(Rotate rotate) {
  constexpr int kMostSweeps = 40;
  STRIDED_ROLLED
  for (int sweep = 0; sweep < kMostSweeps; ++sweep) {
    bool rotated = false;
    for_each_element<N, N>([&](int p, int q) {
      if (p < q) rotated |= rotate(p, q, sweep);
    });
    if (!rotated) return true;
  }
  return false;
}

}  // namespace strided::small
