// The one problem behind every matmul, its two gradients, and the solve's updates.
#pragma once

#include "strided/core/layout.h"
#include "strided/core/target.h"

namespace strided::gemm {

// Positions in an axis's strides.
constexpr int A = 0;
constexpr int B = 1;
constexpr int C = 2;

inline void swap_operands(Axes<3>& axes) {
  for (auto& axis : axes) std::swap(axis.stride[A], axis.stride[B]);
}

// INT64_MAX if the operand moves along none of the axes.
template <int N>
int64_t least_stride(const Axes<N>& axes, int operand) {
  int64_t least = INT64_MAX;
  for (const auto& axis : axes) {
    if (axis.stride[operand] != 0) least = std::min(least, axis.stride[operand]);
  }
  return least;
}

template <int N>
std::string describe_extents(const Axes<N>& batch, const Axes<N>& m, const Axes<N>& n, const Axes<N>& k) {
  return "batch=" + describe(batch) + " m=" + describe(m) + " n=" + describe(n) + " k=" + describe(k);
}

enum class Addend : uint8_t {
  none,
  result,  // C holds it already
  dense,   // it has C's offsets and alignment, so our epilogues read it where it lies
  row      // one dense, aligned value per N, which some epilogues can add
};

// C[batch, m, n] = alpha * (sum over k of A[batch, m, k] * B[batch, k, n]) + beta * addend.
// Each of the four indices may span any number of axes.
struct Product {
  Dtype dtype = Dtype::f32;
  Axes<3> batch, m, n, k;
  std::array<int, 3> alignment{kVectorBytes, kVectorBytes, kVectorBytes};  // of each first element, in bytes
  std::array<bool, 2> conj{};
  Addend addend = Addend::none;
  int64_t bias_stride = 0;            // along a batch of one axis, if each item has a row of its own
  bool wide_result = false;           // C is in the accumulator type of a half type, which only BLAS writes
  int64_t scratch_limit = INT64_MAX;  // in bytes, for packed operands and partial sums together

  // Files an axis outside the matrices by which operands move along it. This is the fold: a broadcast axis is
  // more rows, more columns or, where the result is what is shared, more terms of the sum.
  void add_outer(const Axis<3>& axis) {
    const bool a = axis.stride[A] != 0;
    const bool b = axis.stride[B] != 0;
    (axis.stride[C] == 0 ? k : a == b ? batch : a ? m : n).push_back(axis);
  }

  void collapse_axes() {
    batch = collapse(std::move(batch), C);
    m = collapse(std::move(m), C);
    n = collapse(std::move(n), C);
    k = collapse(std::move(k), A);
  }

  // The same problem, written as C' = B' A'.
  void transpose() {
    std::swap(m, n);
    std::swap(alignment[A], alignment[B]);
    std::swap(conj[A], conj[B]);
    for (Axes<3>* group : {&batch, &m, &n, &k}) swap_operands(*group);
  }

  int64_t outputs() const { return count(batch) * count(m) * count(n); }

  bool adds_a_matrix() const { return addend == Addend::result || addend == Addend::dense; }

  // For an epilogue that takes no bias, which then has to be copied into the result first.
  void demote_bias() {
    if (addend == Addend::row) addend = Addend::result;
  }

  std::string describe() const { return describe_extents(batch, m, n, k); }
};

// How BLAS addresses a matrix: along which axis it is contiguous, and the distance between those lines.
struct Matrix {
  bool row_major = true;
  int64_t ld = 0;  // 0 if BLAS cannot address it
  int64_t line = 0;
};

inline Matrix as_matrix(const Axis<3>& rows, const Axis<3>& columns, int operand) {
  for (const bool row_major : {true, false}) {
    const Axis<3>& inner = row_major ? columns : rows;
    const Axis<3>& outer = row_major ? rows : columns;
    if (inner.size > 1 && inner.stride[operand] != 1) continue;
    // A single line has no distance to the next, so it is given one that suits every alignment.
    const int64_t ld = outer.size == 1 ? round_up(inner.size, kVectorBytes) : outer.stride[operand];
    if (ld >= inner.size && ld <= INT32_MAX) return {row_major, ld, inner.size};
  }
  return {};
}

}  // namespace strided::gemm
