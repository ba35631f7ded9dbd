// The eigenvalues and eigenvectors of a Hermitian matrix: a = vectors^H diag(values) vectors, in ascending order. The
// matrix is normalised, and the vectors are computed only if they are `wanted`. Each function says if it converged.
#pragma once

#include "strided/linalg/small/algebra/reductions.h"

namespace strided::small {

// In registers, by cyclic Jacobi rotations on the lower triangle.
template <class T, int N>
STRIDED_PORTABLE bool factor_eigh(const Solo& team, RegisterMatrix<T, N>& matrix, Real<T>* values, Real<T>* /*work*/,
                                  RegisterMatrix<T, N>& vectors, bool wanted) {
  using R = Real<T>;
  constexpr R kTolerance = kEpsilon<R> * kEpsilon<R> / 4;
  auto& a = matrix.tile.at;
  R diagonal[N];
  STRIDED_UNROLL
  for (int i = 0; i < N; ++i) diagonal[i] = i < matrix.rows ? real(a[i][i]) : static_cast<R>(INFINITY);
  const auto get = [&](int r, int c) { return r > c ? a[r][c] : conj(a[c][r]); };
  const auto set = [&](int r, int c, T x) { (r > c ? a[r][c] : a[c][r]) = r > c ? x : conj(x); };
  assign_identity(team, vectors);
  const bool converged = sweep_pairs<N>([&](int p, int q, int /*sweep*/) {
    if (!(abs_squared(a[q][p]) > kTolerance * std::fabs(diagonal[p] * diagonal[q]) + Jacobi<T>::kLeastSquare))
      return false;
    const Jacobi<T> rotation(diagonal[p], diagonal[q], get(p, q));
    diagonal[p] -= rotation.shift;
    diagonal[q] += rotation.shift;
    a[q][p] = T{};
    STRIDED_UNROLL
    for (int c = 0; c < N; ++c) {
      if (c == p || c == q) continue;
      T upper = get(p, c), lower = get(q, c);
      rotation.apply(upper, lower);
      set(p, c, upper), set(q, c, lower);
    }
    if (wanted) rotation.apply(vectors.tile, p, q);
    return true;
  });
  sort_rows(diagonal, vectors.tile);
  STRIDED_UNROLL
  for (int i = 0; i < N; ++i) values[i] = diagonal[i];
  return converged;
}

// One implicit QR step with Wilkinson's shift on a symmetric tridiagonal matrix. It calls rotate(k, rotation) for each
// k.
template <class R, class Rotate>
STRIDED_PORTABLE void chase_tridiagonal(const Band<R>& band, Rotate rotate) {
  const int last = band.last;
  const R half_gap = (band.diagonal(last - 1) - band.diagonal(last)) / 2, square = abs_squared(band.off(last - 1));
  const R sum = half_gap * half_gap + square;
  const R shift =
      band.diagonal(last) - square * reciprocal(half_gap + std::copysign(sum * inverse_sqrt(sum), half_gap));
  R diagonal = band.diagonal(band.first), coupling = band.off(band.first), head = diagonal - shift, bulge = coupling;
  STRIDED_ROLLED
  for (int k = band.first; k < last; ++k) {
    const R below = band.diagonal(k + 1), next = band.off(k + 1);
    R length;
    const Givens<R> g = givens(head, bulge, length);
    const R mixed = (below - diagonal) * g.s + 2 * coupling * g.c;
    band.set_off_above(k, length);
    band.set_diagonal(k, diagonal + g.s * mixed);
    rotate(k, g);
    diagonal = below - g.s * mixed;
    head = g.c * mixed - coupling;
    bulge = g.s * next;
    coupling = g.c * next;
  }
  band.set_diagonal(last, diagonal);
  band.set_off_above(last, head);
}

// In shared memory, through tridiagonal form. It ends in a barrier.
template <class Team, class T>
STRIDED_PORTABLE bool factor_eigh(Team& team, SharedMatrix<T>& a, Real<T>* values, Real<T>* scratch,
                                  SharedMatrix<T>& vectors, bool wanted) {
  using R = Real<T>;
  const Work<T> work(scratch, a.rows);
  const int across = wanted ? a.across() : 0;
  if (wanted) assign_identity(team, vectors);
  tridiagonalise(team, a, values, work, vectors, wanted);
  const bool converged = deflate<1, R>(
      team, a.rows, [&](int i, bool /*strict*/) { return std::fabs(values[i]) + std::fabs(values[i + 1]); },
      [&](int i) -> R& { return work.off_diagonal[i]; },
      [&](int first, int last, int /*stalls*/) {
        const Band<R> band(team, values, work, first, last);
        team.sync();
        if (first < last) {
          SweptColumn<T> own(vectors, team.rank, first, last, team.rank >= across);
          chase_tridiagonal(band, [&](int k, Givens<R> g) {
            own.rotate(k, g);
            if (band.writes) work.left[k] = g;
          });
          own.finish();
        }
        team.sync();
        for_each(team, team.size, across, [&](int j) { rotate_rows(vectors, j, work.left, first, last); });
      });
  sort_values<false>(team, values, a.rows, work);
  for_each(team, 0, across, [&](int j) { exchange_sorted_rows(vectors, j, a.rows, work); });
  team.sync();
  return converged;
}

}  // namespace strided::small
