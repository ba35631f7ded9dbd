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

template <class T>
using Pivot = Candidate<typename Format<Real<T>>::Bits>;

// Adding 1 puts a zero above no row at all.
template <class T>
STRIDED_PORTABLE Pivot<T> as_pivot(T value, int index) {
  return {Format<Real<T>>::bits(abs1(value)) + 1, index};
}

// Takes multiples of the pivot's row, `top`, from other rows of a panel. Column c then holds the multiplier.
template <class T>
struct Elimination {
  using Row = typename SharedMatrix<T>::Row;

  Row top;
  int c;
  Denominator<T> pivot;

  STRIDED_PORTABLE Elimination(const Row& row, int column)
      : top(row), c(column), pivot(is_zero(row.at[column]) ? T{1} : row.at[column]) {}

  STRIDED_PORTABLE void apply(Row& own) const {
    own.at[c] = pivot.exact_quotient(own.at[c]);
    STRIDED_UNROLL
    for (int later = 0; later < SharedMatrix<T>::kTile; ++later) {
      if (later > c) add_product(own.at[later], -own.at[c], top.at[later]);
    }
  }
};

// Factors column `panel` of the tiles in the registers of `lanes` lanes of one warp, and exchanges rows only within it.
// A row stays where it was loaded, and only its position changes.
template <class Team, class T>
STRIDED_PORTABLE void factor_short_panel(const Team& team, int lanes, const SharedMatrix<T>& a, int panel,
                                         int* pivots) {
  using Row = typename SharedMatrix<T>::Row;
  constexpr int kTile = SharedMatrix<T>::kTile;
  Row rows[kPanelRowsPerLane];
  int positions[kPanelRowsPerLane];
  STRIDED_UNROLL
  for (int r = 0; r < kPanelRowsPerLane; ++r) {
    const int row = panel * kTile + r * lanes + team.rank;
    positions[r] = row < a.rows ? row : -1;
    rows[r] = row < a.rows ? a.row(row, panel) : Row{};
  }
  STRIDED_UNROLL
  for (int c = 0; c < kTile; ++c) {
    const int k = panel * kTile + c;
    if (k >= lesser(a.rows, a.columns)) break;
    Pivot<T> best;
    Row top = rows[0];
    STRIDED_UNROLL
    for (int r = 0; r < kPanelRowsPerLane; ++r) {
      const Pivot<T> own = as_pivot(rows[r].at[c], positions[r]);
      if ((positions[r] >= k) & Best::beats(own, best)) best = own, top = rows[r];
    }
    // The low bits of the index say which lane has the row.
    best.index = static_cast<int>(static_cast<unsigned>(best.index) * 32) + team.rank;
    const int winner = team.reduce_lanes(best, Best{}, lanes).index, chosen = winner >> 5;
    STRIDED_UNROLL
    for (int later = c; later < kTile; ++later) top.at[later] = team.broadcast(top.at[later], winner & 31, lanes);
    if (team.rank == 0) pivots[k] = chosen + 1;
    const Elimination<T> step(top, c);
    STRIDED_UNROLL
    for (int r = 0; r < kPanelRowsPerLane; ++r) {
      positions[r] = positions[r] == chosen ? k : positions[r] == k ? chosen : positions[r];
      Row updated = rows[r];
      step.apply(updated);
      STRIDED_UNROLL
      for (int later = c; later < kTile; ++later)
        rows[r].at[later] = positions[r] > k ? updated.at[later] : rows[r].at[later];
    }
  }
  team.sync_lanes();
  STRIDED_UNROLL
  for (int r = 0; r < kPanelRowsPerLane; ++r) {
    if (positions[r] >= 0) a.row(positions[r], panel) = rows[r];
  }
}

// The same for a panel of any length, which stays in shared memory.
template <class Team, class T>
STRIDED_PORTABLE void factor_long_panel(Team& team, const SharedMatrix<T>& a, int panel, int* pivots) {
  using Row = typename SharedMatrix<T>::Row;
  constexpr int kTile = SharedMatrix<T>::kTile;
  STRIDED_UNROLL
  for (int c = 0; c < kTile; ++c) {
    const int k = panel * kTile + c;
    if (k >= lesser(a.rows, a.columns)) break;
    Pivot<T> best;
    for_each(team, k, a.rows, [&](int row) { best = Best{}(best, as_pivot(a.row(row, panel).at[c], row)); });
    const int chosen = team.reduce(best, Best{}).index;
    if (team.rank == 0) {
      a.swap_rows(k, chosen, panel);
      pivots[k] = chosen + 1;
    }
    team.sync();
    const Elimination<T> step(a.row(k, panel), c);
    // A thread next searches the rows that it has updated.
    for_each(team, k + 1, a.rows, [&](int row) {
      Row own = a.row(row, panel);
      step.apply(own);
      a.row(row, panel) = own;
    });
  }
}

// It ends in a barrier.
template <class Team, class T>
STRIDED_PORTABLE int factor_lu(Team& team, const SharedMatrix<T>& a, int* pivots) {
  constexpr int kTile = SharedMatrix<T>::kTile;
  const int steps = lesser(a.rows, a.columns);
  const int lanes = lesser(int{team.size}, 32);
  STRIDED_ROLLED
  for (int k = 0; k * kTile < steps; ++k) {
    if (a.rows - k * kTile > kPanelRowsPerLane * lanes) {
      factor_long_panel(team, a, k, pivots);
    } else if (team.rank < lanes) {
      factor_short_panel(team, lanes, a, k, pivots);
    }
    team.sync();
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
  return first_zero_on_diagonal(team, a);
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

// An option of the routines that solve through LU: the system's matrix is A^H.
constexpr int kAdjointSystem = 1;

template <class Team, class LU, class X>
STRIDED_PORTABLE void solve_lu(const Team& team, const LU& lu, const int* pivots, X& x, bool adjoint_system) {
  adjoint_system ? solve_lu_adjoint(team, lu, pivots, x) : solve_lu(team, lu, pivots, x);
}

}  // namespace strided::small
