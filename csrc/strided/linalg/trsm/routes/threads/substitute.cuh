// Substitution by one thread, on matrices that a block has staged in shared memory.
#pragma once

#include "strided/device/thread_tiles.cuh"
#include "strided/linalg/trsm/lower.cuh"

namespace strided::trsm::threads {

// A block's matrices of one operand, or a view of them.
template <class T>
struct Tile {
  T* data;
  Steps steps;

  STRIDED_INLINE T& operator()(int item, int i, int j) const { return data[steps.at(item, i, j)]; }
  STRIDED_INLINE Tile transposed() const { return {data, steps.transposed()}; }

  // With its n rows in reverse. An upper system is a lower one whose rows and columns both are.
  STRIDED_INLINE Tile upside_down(int n) const {
    return {&(*this)(0, n - 1, 0), {steps.item_step, -steps.row_step, steps.column_step}};
  }
  STRIDED_INLINE Tile reversed(int n) const { return upside_down(n).transposed().upside_down(n).transposed(); }
};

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

}  // namespace strided::trsm::threads
