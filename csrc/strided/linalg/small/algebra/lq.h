// The LQ factorisation of a wide matrix in shared memory. Where the matrix is plainly of full rank, it does the work of
// a singular value decomposition in a fraction of the time.
#pragma once

#include "strided/linalg/small/algebra/reductions.h"
#include "strided/linalg/small/algebra/triangular.h"

namespace strided::small {

// a = l q. The rows of q are orthonormal. It ends in a barrier.
template <class Team, class T>
STRIDED_PORTABLE void factor_lq(Team& team, const SharedMatrix<T>& a, SharedMatrix<T>& l, SharedMatrix<T>& q, T* taus) {
  assign_identity(team, l);
  assign(team, q, a);
  STRIDED_ROLLED
  for (int k = 0; k < q.rows; ++k) {
    T* const row = &q.at(k, 0);
    for_each(team, 0, k, [&](int j) { l.at(k, j) = row[j]; });
    const auto h = make_reflector(team, row, k, q.columns, [&](int j) { return conj(row[j]); });
    if (team.rank == 0) l.at(k, k) = h.beta, taus[k] = h.tau;
    reflect_rows(team, row, k, h.tau, q, k + 1);
  }
  form_rows(team, q, q.rows, taus);
}

template <class Team, class T>
STRIDED_PORTABLE Real<T> frobenius_norm(Team& team, const SharedMatrix<T>& a) {
  Real<T> squares = 0;
  for_each_tile(team, a.down(), a.across(), [&](int i, int j) {
    const auto tile = a.get(i, j);
    for_each_element<SharedMatrix<T>::kTile, SharedMatrix<T>::kTile>(
        [&](int r, int c) { squares += abs_squared(tile.at[r][c]); });
  });
  return std::sqrt(team.reduce(squares, Sum{}));
}

// Turns q into l^-H q, which for a matrix of full rank is the adjoint of its pseudoinverse. Returns whether every
// singular value of a matrix with this Frobenius norm is sure to exceed both `atol`, and `rtol` times the largest.
template <class Team, class T, class R = Real<T>>
STRIDED_PORTABLE bool invert_lq(Team& team, SharedMatrix<T>& l, SharedMatrix<T>& q, R norm, R atol, R rtol) {
  solve_triangular<Triangle::upper>(team, adjoint(l), q);
  const R rounding = kEpsilon<R> * static_cast<R>(q.columns);
  return 2 * frobenius_norm(team, q) * (greater(atol, rtol * norm) + rounding * norm) < 1;
}

}  // namespace strided::small
