// The steps of solves and factorisations, on matrices that a block has staged in shared memory.
#pragma once

#include "strided/device/thread_tiles.cuh"
#include "strided/linalg/trsm/lower.cuh"

namespace strided::linalg {

// Divides the numbers of a block's jobs by an extent that only the device knows.
struct JobDivisor {
  int value;
  float inverse;

  STRIDED_INLINE JobDivisor(int extent) : value(extent), inverse(1.0f / extent) {}

  // Returns the remainder and leaves the quotient in n, which is under 2^20.
  STRIDED_INLINE int divmod(int& n) const {
    const int whole = n;
    n = static_cast<int>((whole + 0.5f) * inverse);
    return whole - n * value;
  }
};

// A block's matrices of one operand, or a view of them.
template <class T>
struct Tile {
  T* data;
  Steps steps;

  STRIDED_INLINE T& operator()(int item, int i, int j) const { return data[steps.at(item, i, j)]; }
  STRIDED_INLINE Tile from(int i, int j) const { return {&(*this)(0, i, j), steps}; }
  STRIDED_INLINE Tile transposed() const { return {data, steps.transposed()}; }

  // With its n rows in reverse. An upper system is a lower one whose rows and columns both are.
  STRIDED_INLINE Tile upside_down(int n) const {
    return {&(*this)(0, n - 1, 0), {steps.item_step, -steps.row_step, steps.column_step}};
  }
  STRIDED_INLINE Tile reversed(int n) const { return upside_down(n).transposed().upside_down(n).transposed(); }
};

// Calls visit(item, column) for this thread's share of the block's columns.
template <class Visit>
STRIDED_INLINE void for_each_column(int items, int columns, Visit visit) {
  const JobDivisor divisor(columns);
#pragma unroll 1
  for (int job = threadIdx.x; job < items * columns; job += blockDim.x) {
    int item = job;
    const int column = divisor.divmod(item);
    visit(item, column);
  }
}

// One thread solves a lower system for a column of x, kPanel rows at a time in registers. `side(i)` is the right-hand
// side, which may be that column, and `over(rest, entry)` divides by an entry of the diagonal. Unless kLong, n is at
// most kPanel.
template <int kPanel, bool kLong, class T, class Side, class Over>
STRIDED_INLINE void substitute(const Tile<T>& m, bool conj, int n, const Tile<T>& x, int item, int column, Side side,
                               Over over) {
  // The short panel comes first, where there is nothing to subtract from it.
  int start = 0, rows = kLong ? (n - 1) % kPanel + 1 : n;
#pragma unroll 1
  do {
    T rest[kPanel];
    if constexpr (kLong) {
#pragma unroll
      for (int i = 0; i < kPanel; ++i) {
        if (i < rows) rest[i] = side(start + i);
      }
#pragma unroll 2
      for (int j = 0; j < start; ++j) {
        const T unknown = x(item, j, column);
#pragma unroll
        for (int i = 0; i < kPanel; ++i) add_product(rest[i], -conj_if(conj, m(item, start + i, j)), unknown);
      }
    }
#pragma unroll
    for (int i = 0; i < kPanel; ++i) {
      if (i >= rows) break;
      if (!kLong) rest[i] = side(i);
      const T* line = &m(item, start + i, start);
#pragma unroll
      for (int j = 0; j < i; ++j) add_product(rest[i], -conj_if(conj, line[j * m.steps.column_step]), rest[j]);
      rest[i] = over(rest[i], conj_if(conj, line[i * m.steps.column_step]));
      if (!kLong) x(item, i, column) = rest[i];
    }
#pragma unroll
    for (int i = 0; i < kPanel; ++i) {
      if (kLong && i < rows) x(item, start + i, column) = rest[i];
    }
    start += rows;
    rows = kPanel;
  } while (kLong && start < n);
}

struct Divide {
  template <class T>
  STRIDED_INLINE T operator()(T rest, T entry) const {
    return trsm::divide(rest, entry);
  }
};

// The same in place, for an upper matrix.
template <int kPanel, bool kLong, class T, class Over = Divide>
STRIDED_INLINE void solve_upper(const Tile<T>& m, bool conj, int n, const Tile<T>& x, int item, int column,
                                Over over = {}) {
  const Tile<T> flipped = x.upside_down(n);
  substitute<kPanel, kLong>(
      m.reversed(n), conj, n, flipped, item, column, [&](int i) { return flipped(item, i, column); }, over);
}

// The whole block calls emit(item, i, j, sum) for the elements of left * right.
template <int kTile, class T, class Emit>
STRIDED_INLINE void multiply(const Tile<T>& left, const Tile<T>& right, int items, int rows, int columns, int terms,
                             Emit emit, bool conj_right = false) {
  multiply_thread_tiles<kTile>(left.data, left.steps, right.data, right.steps, {0, items, rows, columns}, terms,
                               JobDivisor((rows + kTile - 1) / kTile), JobDivisor((columns + kTile - 1) / kTile), emit,
                               conj_right);
}

}  // namespace strided::linalg
