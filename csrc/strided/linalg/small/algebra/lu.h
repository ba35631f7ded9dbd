// LU with partial pivoting, as LAPACK's getrf stores it: step k exchanges row k with row pivots[k] - 1.
#pragma once

#include "strided/linalg/small/algebra/triangular.h"

namespace strided::small {

// Returns the first column that has no pivot, from 1, or 0.
template <class T, int N>
STRIDED_PORTABLE int factor_lu(const Solo& /*team*/, RegisterMatrix<T, N>& matrix, int* pivots) {
  Tile<T, N, N>& a = matrix.tile;
  int info = 0;
  STRIDED_UNROLL
  for (int k = 0; k < N; ++k) {
    // A row of padding never wins, since it is not larger than any other.
    int chosen = k;
    Real<T> largest = abs1(a.at[k][k]);
    STRIDED_UNROLL
    for (int r = k + 1; r < N; ++r) {
      if (abs1(a.at[r][k]) > largest) largest = abs1(a.at[r][k]), chosen = r;
    }
    pivots[k] = chosen + 1;
    exchange_rows(a, k, chosen);
    if (largest == 0 && info == 0 && k < lesser(matrix.rows, matrix.columns)) info = k + 1;
    const Denominator<T> pivot(largest == 0 ? T{1} : a.at[k][k]);
    STRIDED_UNROLL
    for (int r = k + 1; r < N; ++r) {
      a.at[r][k] = pivot.exact_quotient(a.at[r][k]);
      STRIDED_UNROLL
      for (int c = k + 1; c < N; ++c) add_product(a.at[r][c], -a.at[r][k], a.at[k][c]);
    }
  }
  return info;
}

// Factors column `panel` of the tiles, with a thread to each row, and exchanges rows only within it.
template <class Team, class T>
STRIDED_PORTABLE void factor_lu_panel(Team& team, const SharedMatrix<T>& a, int panel, int* pivots, int& info) {
  using Row = typename SharedMatrix<T>::Row;
  using Pivot = Candidate<typename Format<Real<T>>::Bits>;
  constexpr int kTile = SharedMatrix<T>::kTile;
  Pivot best;
  // A thread meets its rows in order, so the earlier of two equal ones stays. Adding 1 puts a zero above no row at all.
  const auto consider = [&](T value, int row) {
    const auto magnitude = Format<Real<T>>::bits(abs1(value)) + 1;
    if (magnitude > best.magnitude) best = {magnitude, row};
  };
  for_each(team, panel * kTile, a.rows, [&](int row) { consider(a.row(row, panel).at[0], row); });
  STRIDED_UNROLL
  for (int c = 0; c < kTile; ++c) {
    const int k = panel * kTile + c;
    if (k >= lesser(a.rows, a.columns)) break;
    const int chosen = team.reduce(best, Best{}).index;
    const Row top = a.row(chosen, panel);
    team.sync();
    // The thread that will update the chosen row makes the exchange, so no other needs to see it yet.
    if (team.rank == ((chosen - k - 1) & (team.size - 1))) {
      a.row(chosen, panel) = Row(a.row(k, panel));
      a.row(k, panel) = top;
      pivots[k] = chosen + 1;
    }
    if (is_zero(top.at[c]) && info == 0) info = k + 1;
    const Denominator<T> pivot(is_zero(top.at[c]) ? T{1} : top.at[c]);
    best = {};
    for_each(team, k + 1, a.rows, [&](int row) {
      Row own = a.row(row, panel);
      own.at[c] = pivot.exact_quotient(own.at[c]);
      STRIDED_UNROLL
      for (int later = c + 1; later < kTile; ++later) add_product(own.at[later], -own.at[c], top.at[later]);
      a.row(row, panel) = own;
      if (c + 1 < kTile) consider(own.at[(c + 1) % kTile], row);
    });
  }
  team.sync();
}

// It ends in a barrier.
template <class Team, class T>
STRIDED_PORTABLE int factor_lu(Team& team, const SharedMatrix<T>& a, int* pivots) {
  constexpr int kTile = SharedMatrix<T>::kTile;
  const int steps = lesser(a.rows, a.columns);
  int info = 0;
  STRIDED_ROLLED
  for (int k = 0; k * kTile < steps; ++k) {
    factor_lu_panel(team, a, k, pivots, info);
    for_each(team, 0, a.across(), [&](int j) {
      if (j == k) return;
      STRIDED_UNROLL
      for (int c = 0; c < kTile; ++c) {
        if (const int row = k * kTile + c; row < steps) a.swap_rows(row, pivots[row] - 1, j);
      }
      if (j < k) return;
      auto tile = a.get(k, j);
      substitute<Triangle::unit_lower>(a.get(k, k), kTile, tile);
      a.set(k, j, tile);
    });
    team.sync();
    // Adjacent threads go down a column of tiles, where wide elements meet fewer bank conflicts than along a row.
    for_each_tile(team, a.across() - k - 1, a.down() - k - 1, [&](int j, int i) {
      auto tile = a.get(k + 1 + i, k + 1 + j);
      accumulate<-1>(tile, a.get(k + 1 + i, k), a.get(k, k + 1 + j));
      a.set(k + 1 + i, k + 1 + j, tile);
    });
    team.sync();
  }
  return info;
}

// For A = P L U, `forward` multiplies by P^T and `backward` by P.
enum class Exchanges : uint8_t { forward, backward };

// A caller's pivots may be anything, so they are clamped. It ends in a barrier.
template <Exchanges kOrder, class Team, class X>
STRIDED_PORTABLE void permute_rows(const Team& team, const int* pivots, const X& x) {
  for_each(team, 0, x.across(), [&](int j) {
    STRIDED_ROLLED
    for (int step = 0; step < x.rows; ++step) {
      const int k = kOrder == Exchanges::forward ? step : x.rows - 1 - step;
      x.swap_rows(k, lesser(greater(pivots[k], 1), x.rows) - 1, j);
    }
  });
  team.sync();
}

// For the pivots of a factorisation, which never name an earlier row.
template <Exchanges kOrder, class Team, class T, int N>
STRIDED_PORTABLE void permute_rows(const Team& /*team*/, const int* pivots, RegisterMatrix<T, N>& x) {
  STRIDED_UNROLL
  for (int step = 0; step < N; ++step) {
    const int k = kOrder == Exchanges::forward ? step : N - 1 - step;
    exchange_rows(x.tile, k, pivots[k] - 1);
  }
}

// x = A^-1 x.
template <class Team, class LU, class X>
STRIDED_PORTABLE void solve_lu(const Team& team, const LU& lu, const int* pivots, X& x) {
  permute_rows<Exchanges::forward>(team, pivots, x);
  solve_triangular<Triangle::unit_lower>(team, lu, x);
  solve_triangular<Triangle::upper>(team, lu, x);
}

// x = A^-H x.
template <class Team, class LU, class X>
STRIDED_PORTABLE void solve_lu_adjoint(const Team& team, const LU& lu, const int* pivots, X& x) {
  solve_triangular<Triangle::lower>(team, adjoint(lu), x);
  solve_triangular<Triangle::unit_upper>(team, adjoint(lu), x);
  permute_rows<Exchanges::backward>(team, pivots, x);
}

}  // namespace strided::small
