// The Cholesky factorisation.
#pragma once

#include "strided/linalg/small/algebra/triangular.h"

namespace strided::small {

// Finishes column k of a tile from the row of the diagonal tile `l` that has its pivot, from row `first` down.
template <class T, int N>
STRIDED_PORTABLE void eliminate_column(Tile<T, N, N>& x, const Tile<T, N, N>& l, int k, int first) {
  const Denominator<Real<T>> root(real(l.at[k][k]));
  STRIDED_UNROLL
  for (int r = 0; r < N; ++r) {
    if (r < first) continue;
    STRIDED_UNROLL
    for (int c = 0; c < k; ++c) add_product(x.at[r][k], -x.at[r][c], conj(l.at[k][c]));
    x.at[r][k] = by_parts(x.at[r][k], [&](Real<T> part) { return root.exact_quotient(part); });
  }
}

// Returns the first column whose pivot is not positive, from 1, or 0. A NaN counts unless it is to pass.
template <class T, int N>
STRIDED_PORTABLE int factor_cholesky(Tile<T, N, N>& a, int order, bool passes_nan) {
  int info = 0;
  STRIDED_UNROLL
  for (int k = 0; k < N; ++k) {
    Real<T> pivot = real(a.at[k][k]);
    STRIDED_UNROLL
    for (int c = 0; c < k; ++c) {
      pivot -= abs_squared(a.at[k][c]);
      a.at[c][k] = T{};
    }
    if (k >= order) pivot = 1;
    if ((passes_nan ? pivot <= 0 : !(pivot > 0)) && info == 0) info = k + 1;
    a.at[k][k] = T{std::sqrt(pivot)};
    eliminate_column(a, a, k, k + 1);
  }
  return info;
}

// Replaces `a` with L, where L L^H has its lower triangle. Returns LAPACK's info, and ends in a barrier.
template <class Team, class A>
STRIDED_PORTABLE int factor_cholesky(const Team& team, A& a, bool passes_nan) {
  using Block = BlockOf<A>;
  constexpr int kTile = Block::kRows;
  int info = 0;
  STRIDED_ROLLED
  for (int k = 0; k < a.down(); ++k) {
    // Every thread factors the diagonal tile, which is sooner done than passing it round.
    Block diagonal = a.get(k, k);
    const int failed = factor_cholesky(diagonal, a.rows - k * kTile, passes_nan);
    if (failed != 0 && info == 0) info = k * kTile + failed;
    for_each(team, k + 1, a.down(), [&](int i) {
      Block tile = a.get(i, k);
      STRIDED_UNROLL
      for (int c = 0; c < kTile; ++c) eliminate_column(tile, diagonal, c, 0);
      a.set(i, k, tile);
      a.set(k, i, Block{});
    });
    team.sync();
    if (team.rank == team.size - 1) a.set(k, k, diagonal);
    for_each_lower_tile(team, a.down() - k - 1, [&](int i, int j) {
      Block tile = a.get(k + 1 + i, k + 1 + j);
      accumulate<-1>(tile, a.get(k + 1 + i, k), transpose<true>(a.get(k + 1 + j, k)));
      a.set(k + 1 + i, k + 1 + j, tile);
    });
    team.sync();
  }
  return info;
}

// x = (L L^H)^-1 x.
template <class Team, class L, class X>
STRIDED_PORTABLE void solve_cholesky(const Team& team, const L& l, X& x) {
  solve_triangular<Triangle::lower>(team, l, x);
  solve_triangular<Triangle::upper>(team, adjoint(l), x);
}

}  // namespace strided::small
