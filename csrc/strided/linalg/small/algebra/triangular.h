// Triangular solves, by substitution.
#pragma once

#include "strided/linalg/small/algebra/expressions.h"

namespace strided::small {

enum class Triangle : uint8_t { lower, unit_lower, upper, unit_upper };

constexpr bool is_upper(Triangle t) { return t == Triangle::upper || t == Triangle::unit_upper; }
constexpr bool is_unit(Triangle t) { return t == Triangle::unit_lower || t == Triangle::unit_upper; }

// x = m^-1 x. Past `order`, the diagonal is padding and counts as 1.
template <Triangle kTriangle, class T, int N, int C>
STRIDED_PORTABLE void substitute(const Tile<T, N, N>& m, int order, Tile<T, N, C>& x) {
  constexpr bool kUpper = is_upper(kTriangle), kUnit = is_unit(kTriangle);
  STRIDED_UNROLL
  for (int step = 0; step < N; ++step) {
    const int k = kUpper ? N - 1 - step : step;
    if constexpr (!kUnit) {
      const Denominator<T> diagonal(k < order ? m.at[k][k] : T{1});
      STRIDED_UNROLL
      for (T& unknown : x.at[k]) unknown = diagonal.quotient(unknown);
    }
    for_each_element<N, C>([&](int r, int c) {
      if (kUpper ? r < k : r > k) add_product(x.at[r][c], -m.at[r][k], x.at[k][c]);
    });
  }
}

// Each step subtracts the band of unknowns that the step before found from all that are left, and finishes the next.
template <Triangle kTriangle, class Team, class M, class X>
STRIDED_PORTABLE void solve_right_looking(const Team& team, const M& m, X&& x) {
  constexpr int kDirection = is_upper(kTriangle) ? -1 : 1;
  const int bands = m.down();
  STRIDED_ROLLED
  for (int step = 0; step < bands; ++step) {
    const int k = kDirection < 0 ? bands - 1 - step : step;
    for_each_tile(team, step == 0 ? 1 : bands - step, x.across(), [&](int distance, int j) {
      const int i = k + kDirection * distance;
      auto tile = x.get(i, j);
      if (step > 0) accumulate<-1>(tile, m.get(i, k - kDirection), x.get(k - kDirection, j));
      if (distance == 0) substitute<kTriangle>(m.get(k, k), m.rows - k * BlockOf<M>::kRows, tile);
      x.set(i, j, tile);
    });
    team.sync();
  }
}

// A thread finishes a whole column of tiles by itself, and writes each tile once.
template <Triangle kTriangle, class Team, class M, class X>
STRIDED_PORTABLE void solve_left_looking(const Team& team, const M& m, X&& x) {
  const int bands = m.down();
  for_each(team, 0, x.across(), [&](int j) {
    for_each(Solo{}, 0, bands, [&](int step) {
      const int i = is_upper(kTriangle) ? bands - 1 - step : step, first = is_upper(kTriangle) ? i + 1 : 0;
      auto tile = x.get(i, j);
      for_each(Solo{}, first, first + step, [&](int k) { accumulate<-1>(tile, m.get(i, k), x.get(k, j)); });
      substitute<kTriangle>(m.get(i, i), m.rows - i * BlockOf<M>::kRows, tile);
      x.set(i, j, tile);
    });
  });
  team.sync();
}

// x = m^-1 x, reading only that triangle of m. It ends in a barrier.
template <Triangle kTriangle, class Team, class M, class X>
STRIDED_PORTABLE void solve_triangular(const Team& team, const M& m, X&& x) {
  if constexpr (std::is_base_of_v<Solo, Team>) {
    solve_left_looking<kTriangle>(team, m, x);
  } else {
    // Whole tiles load the least for each product, so they go first if there are enough of them for the threads.
    const Sliced<std::decay_t<X>> columns{x};
    if (2 * x.across() > team.size) {
      solve_left_looking<kTriangle>(team, m, x);
    } else if (2 * x.columns > team.size) {
      solve_left_looking<kTriangle>(team, m, columns);
    } else {
      solve_right_looking<kTriangle>(team, m, columns);
    }
  }
}

}  // namespace strided::small
