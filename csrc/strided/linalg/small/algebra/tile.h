// A tile is a small matrix in one thread's registers. Every index below is a constant once the loops are unrolled.
#pragma once

#include "strided/linalg/small/algebra/scalar.h"

namespace strided::small {

template <class T, int R, int C>
struct Tile {
  using Value = T;
  static constexpr int kRows = R, kColumns = C;

  T at[R][C];
};

// Calls visit(r, c) for each element of an R x C tile.
template <int R, int C, class Visit>
STRIDED_PORTABLE void for_each_element(Visit visit) {
  STRIDED_UNROLL
  for (int r = 0; r < R; ++r) {
    STRIDED_UNROLL
    for (int c = 0; c < C; ++c) visit(r, c);
  }
}

template <bool kConj, class T, int R, int C>
STRIDED_PORTABLE Tile<T, C, R> transpose(const Tile<T, R, C>& a) {
  Tile<T, C, R> result;
  for_each_element<R, C>([&](int r, int c) { result.at[c][r] = kConj ? conj(a.at[r][c]) : a.at[r][c]; });
  return result;
}

template <bool kConj, class T, int R, int C>
STRIDED_PORTABLE Tile<T, R, C> conj_if(Tile<T, R, C> a) {
  if constexpr (kConj) for_each_element<R, C>([&](int r, int c) { a.at[r][c] = conj(a.at[r][c]); });
  return a;
}

// sum += kSign * a * b.
template <int kSign = 1, class T, int R, int K, int C>
STRIDED_PORTABLE void accumulate(Tile<T, R, C>& sum, const Tile<T, R, K>& a, const Tile<T, K, C>& b) {
  STRIDED_UNROLL
  for (int k = 0; k < K; ++k) {
    for_each_element<R, C>(
        [&](int r, int c) { add_product(sum.at[r][c], kSign < 0 ? -a.at[r][k] : a.at[r][k], b.at[k][c]); });
  }
}

// Exchanges row k with row `other`, which is not above it. Selecting keeps the tile in registers.
template <class T, int R, int C>
STRIDED_PORTABLE void exchange_rows(Tile<T, R, C>& a, int k, int other) {
  for_each_element<R, C>([&](int r, int c) {
    if (r <= k) return;
    const T upper = a.at[k][c], lower = a.at[r][c];
    a.at[k][c] = r == other ? lower : upper;
    a.at[r][c] = r == other ? upper : lower;
  });
}

}  // namespace strided::small
