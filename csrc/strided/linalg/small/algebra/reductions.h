// Householder reductions of a matrix in shared memory to tridiagonal, bidiagonal and Hessenberg form.
#pragma once

#include "strided/linalg/small/algebra/householder.h"
#include "strided/linalg/small/algebra/spectrum.h"

namespace strided::small {

// The reflector that clears element(i) for k < i < length. It sets what reflect() reads of v, which may be where the
// elements are, and ends in a barrier.
template <class Team, class T, class Element>
STRIDED_PORTABLE Reflector<T> make_reflector(Team& team, T* v, int k, int length, Element element) {
  constexpr int kTile = SharedMatrix<T>::kTile;
  const T head = element(k);
  Real<T> largest = 0, squares = 0;
  for_each(team, k + 1, length, [&](int i) { largest = max_or_nan(largest, largest_part(element(i))); });
  Reflector<T> h(head, team.reduce(largest, Largest{}));
  for_each(team, k + 1, length, [&](int i) { squares += abs_squared(h.scaled(element(i))); });
  h.finish(team.reduce(squares, Sum{}));
  for_each(team, k / kTile * kTile, (length + kTile - 1) / kTile * kTile,
           [&](int i) { v[i] = i > k && i < length ? h.vector_element(element(i)) : T{Real<T>(i == k)}; });
  team.sync();
  return h;
}

// Calls finish(row, dot, first tile, step, end) with the product of each row of x, from row `first` on, and v, which is
// zero before element k. The lanes that share a row each get the product, and their own tiles of that row.
template <class Team, class T, class Finish>
STRIDED_PORTABLE void multiply_rows(const Team& team, const SharedMatrix<T>& x, int first, const T* v, int k,
                                    Finish finish) {
  using Row = typename SharedMatrix<T>::Row;
  constexpr int kTile = SharedMatrix<T>::kTile;
  const int bits =
      greater(0, lesser(lesser(5, log2_up(x.across() - k / kTile)), log2_up(team.size) - log2_up(x.rows - first)));
  const int lanes = 1 << bits, begin = k / kTile + (team.rank & (lanes - 1));
  STRIDED_ROLLED
  for (int start = first; start < x.rows; start += team.size >> bits) {
    const int row = start + (team.rank >> bits), end = row < x.rows ? x.across() : 0;
    T dot{};
    STRIDED_ROLLED
    for (int j = begin; j < end; j += lanes) {
      const Row line = x.row(row, j), part = reinterpret_cast<const Row*>(v)[j];
      STRIDED_UNROLL
      for (int c = 0; c < kTile; ++c) add_product(dot, line.at[c], part.at[c]);
    }
    finish(row, team.reduce_lanes(dot, Sum{}, lanes), begin, lanes, end);
  }
}

// x = x (I - tau v v^H) from row `first` on, where v is zero before element k. It ends in a barrier.
template <class Team, class T>
STRIDED_PORTABLE void reflect_rows(const Team& team, const T* v, int k, T tau, const SharedMatrix<T>& x, int first) {
  using Row = typename SharedMatrix<T>::Row;
  multiply_rows(team, x, first, v, k, [&](int row, T dot, int begin, int step, int end) {
    const T weight = -(dot * tau);
    STRIDED_ROLLED
    for (int j = begin; j < end; j += step) {
      Row line = x.row(row, j);
      const Row part = reinterpret_cast<const Row*>(v)[j];
      STRIDED_UNROLL
      for (int c = 0; c < SharedMatrix<T>::kTile; ++c) add_product(line.at[c], weight, conj(part.at[c]));
      x.row(row, j) = line;
    }
  });
  team.sync();
}

// The first `count` rows of x hold reflectors. Makes x the first rows of the adjoint of their product. It ends in a
// barrier.
template <class Team, class T>
STRIDED_PORTABLE void form_rows(const Team& team, SharedMatrix<T>& x, int count, const T* taus) {
  if (count < x.rows)
    assign(team, x, map_within(x, [&](int i, int j, T z) { return i < count ? z : T{Real<T>(i == j)}; }));
  STRIDED_ROLLED
  for (int k = count - 1; k >= 0; --k) {
    T* const row = &x.at(k, 0);
    const T tau = conj(taus[k]);
    reflect_rows(team, row, k, tau, x, k + 1);
    for_each(team, 0, x.columns, [&](int j) { row[j] = j < k ? T{} : T{Real<T>(j == k)} - tau * conj(row[j]); });
    team.sync();
  }
}

// a = H^H a H for a Hermitian matrix, from row and column k on, as a - v w^H - w v^H. It ends in a barrier.
template <class Team, class T>
STRIDED_PORTABLE void reflect_hermitian(Team& team, const T* v, int k, T tau, const SharedMatrix<T>& a, T* w) {
  using Row = typename SharedMatrix<T>::Row;
  constexpr int kTile = SharedMatrix<T>::kTile;
  const int first = k / kTile, tiles = a.down() - first;
  T overlap{};
  multiply_rows(team, a, k, v, k, [&](int row, T dot, int begin, int /*step*/, int end) {
    if (begin != first || end == 0) return;
    w[row] = dot * tau;
    add_product(overlap, conj(w[row]), v[row]);
  });
  const T along = team.reduce(overlap, Sum{}) * tau * Real<T>{-0.5};
  for_each(team, first * kTile, a.down() * kTile,
           [&](int i) { w[i] = i >= k && i < a.rows ? w[i] + along * v[i] : T{}; });
  team.sync();
  const auto band = [&](const T* left, const T* right, int i) {
    const Row x = reinterpret_cast<const Row*>(left)[i], y = reinterpret_cast<const Row*>(right)[i];
    Tile<T, kTile, 2> both;
    for_each_element<kTile, 2>([&](int r, int c) { both.at[r][c] = c == 0 ? x.at[r] : y.at[r]; });
    return both;
  };
  for_each_tile(team, tiles, tiles, [&](int i, int j) {
    auto tile = a.get(first + i, first + j);
    accumulate<-1>(tile, band(v, w, first + i), transpose<true>(band(w, v, first + j)));
    a.set(first + i, first + j, tile);
  });
  team.sync();
}

// a = Q T Q^H, where T is real. If `wanted`, q is multiplied by Q^H. It ends in a barrier.
template <class Team, class T>
STRIDED_PORTABLE void tridiagonalise(Team& team, const SharedMatrix<T>& a, Real<T>* diagonal, const Work<T>& work,
                                     const SharedMatrix<T>& q, bool wanted) {
  STRIDED_ROLLED
  for (int k = 1; k < a.rows; ++k) {
    const auto h = make_reflector(team, work.vector, k, a.rows, [&](int i) { return a.at(i, k - 1); });
    if (team.rank == 0) work.off_diagonal[k - 1] = real(h.beta);
    reflect_hermitian(team, work.vector, k, h.tau, a, work.taus);
    if (wanted) reflect(team, work.vector, k, conj(h.tau), q, 1);
  }
  for_each(team, 0, a.rows, [&](int i) { diagonal[i] = real(a.at(i, i)); });
  team.sync();
}

// a = P B Q^H for a wide matrix, where B is real and lower bidiagonal. If `wanted`, p is multiplied by P^H. Q's
// reflectors are left in the rows of a, and in work.taus. It ends in a barrier.
template <class Team, class T>
STRIDED_PORTABLE void bidiagonalise(Team& team, const SharedMatrix<T>& a, Real<T>* diagonal, const Work<T>& work,
                                    const SharedMatrix<T>& p, bool wanted) {
  STRIDED_ROLLED
  for (int k = 0; k < a.rows; ++k) {
    T* const row = &a.at(k, 0);
    const auto g = make_reflector(team, row, k, a.columns, [&](int j) { return conj(row[j]); });
    if (team.rank == 0) diagonal[k] = real(g.beta), work.taus[k] = g.tau;
    if (k + 1 == a.rows) break;
    reflect_rows(team, row, k, g.tau, a, k + 1);
    const auto h = make_reflector(team, work.vector, k + 1, a.rows, [&](int i) { return a.at(i, k); });
    if (team.rank == 0) work.off_diagonal[k] = real(h.beta);
    reflect(team, work.vector, k + 1, conj(h.tau), a, k + 1);
    if (wanted) reflect(team, work.vector, k + 1, conj(h.tau), p, 1);
  }
  team.sync();
}

// a = Q^H a Q, which is zero below its subdiagonal. If `wanted`, q is multiplied by Q^H.
template <class Team, class T>
STRIDED_PORTABLE void reduce_to_hessenberg(Team& team, const SharedMatrix<T>& a, const Work<T>& work,
                                           const SharedMatrix<T>& q, bool wanted) {
  STRIDED_ROLLED
  for (int k = 1; k + 1 < a.rows; ++k) {
    const auto h = make_reflector(team, work.vector, k, a.rows, [&](int i) { return a.at(i, k - 1); });
    for_each(team, k, a.rows, [&](int i) { a.at(i, k - 1) = i == k ? h.beta : T{}; });
    team.sync();
    reflect(team, work.vector, k, conj(h.tau), a, k);
    reflect_rows(team, work.vector, k, h.tau, a, 0);
    if (wanted) reflect(team, work.vector, k, conj(h.tau), q, 0);
  }
}

}  // namespace strided::small
