// What the solve's kernels share: their types, and the one form that they take a system in.
#pragma once

#include "strided/device/index.cuh"
#include "strided/trsm/kernels.h"

namespace strided::trsm {

template <class T>
STRIDED_INLINE T reciprocal(T value) {
  if constexpr (kIsComplex<T>) {
    // Scaled, so that the squares neither overflow nor vanish.
    const auto scale = 1 / fmax(fabs(value.re), fabs(value.im));
    const auto re = value.re * scale, im = value.im * scale, factor = scale / (re * re + im * im);
    return {re * factor, -im * factor};
  } else {
    return 1 / value;
  }
}

template <class T>
STRIDED_INLINE T divide(T a, T b) {
  if constexpr (kIsComplex<T>) {
    return a * reciprocal(b);
  } else {
    return a / b;
  }
}

// A system as a lower-triangular one. An upper one is that with both indices running backwards.
template <class T>
struct Lower {
  const T* m;
  const T* b;
  T* x;
  const T* y;
  T* dm;
  int64_t row[5], across[5];
  int n;
  bool unit, conj;

  Lower(const System& s, const Buffers& buffers) : n(static_cast<int>(s.order())), unit(s.unit), conj(s.conj) {
    const auto start = [&](const void* base, int operand) {
      const int64_t sign = s.upper ? -1 : 1;
      row[operand] = sign * s.rows.stride[operand];
      across[operand] = sign * s.across.stride[operand];
      T* pointer = static_cast<T*>(const_cast<void*>(base));
      return s.upper && base != nullptr ? pointer - (n - 1) * (row[operand] + across[operand]) : pointer;
    };
    m = start(buffers.m, M);
    b = start(buffers.b, B);
    x = start(buffers.x, X);
    y = start(buffers.y, Y);
    dm = start(buffers.dm, DM);
  }

  // Whether an element of the matrix is ever read.
  STRIDED_INLINE bool holds(int i, int j) const { return i > j || (i == j && !unit); }

  STRIDED_INLINE T inverse_diagonal(int64_t offset, int i) const {
    return unit ? T{1} : reciprocal(conj_if(conj, m[offset + i * (row[M] + across[M])]));
  }
};

}  // namespace strided::trsm
