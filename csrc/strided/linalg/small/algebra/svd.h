// The singular value decomposition of a wide matrix: a = shorts^H diag(values) longs, in descending order. The rows of
// `shorts` and `longs` are the vectors of the shorter and the longer side, and `longs` may have rows to spare, which
// complete the basis. The matrix is normalised, and the vectors are computed only if they are `wanted`. Each function
// says if it converged.
#pragma once

#include "strided/linalg/small/algebra/reductions.h"

namespace strided::small {

// In registers, by one-sided Jacobi rotations, which make the rows orthogonal. A QR factorisation then gives their
// directions, which stay orthonormal where a row is zero or is only rounding error.
template <class T, int N>
STRIDED_PORTABLE bool factor_svd(const Solo& team, RegisterMatrix<T, N>& a, Real<T>* values, Real<T>* /*work*/,
                                 RegisterMatrix<T, N>& shorts, RegisterMatrix<T, N>& longs, bool wanted) {
  using R = Real<T>;
  // The test for a rotation takes fourth powers, so the range above 1 is put to use.
  constexpr R kHeadroom = 1 << 16;
  const auto dot = [&](int p, int q) {
    T sum{};
    STRIDED_UNROLL
    for (int c = 0; c < N; ++c) add_product(sum, a.tile.at[p][c], conj(a.tile.at[q][c]));
    return sum;
  };
  assign(team, a, scaled(a, kHeadroom));
  assign_identity(team, shorts);
  const bool converged = sweep_pairs<N>([&](int p, int q, int sweep) {
    const R upper = real(dot(p, p)), lower = real(dot(q, q));
    const T overlap = dot(p, q);
    // It widens slowly, so that the rounding error of the overlap cannot keep the sweeps going.
    const R tolerance = N * kEpsilon<R> * kEpsilon<R> / 64 * static_cast<R>(16 + sweep * sweep);
    if (!(abs_squared(overlap) > tolerance * upper * lower + Jacobi<T>::kLeastSquare)) return false;
    const Jacobi<T> rotation(upper, lower, overlap);
    rotation.apply(a.tile, p, q);
    if (wanted) rotation.apply(shorts.tile, p, q);
    return true;
  });
  R keys[N];
  STRIDED_UNROLL
  for (int i = 0; i < N; ++i) keys[i] = -real(dot(i, i));
  sort_rows(keys, a.tile, shorts.tile);
  STRIDED_UNROLL
  for (int i = 0; i < N; ++i) values[i] = std::sqrt(std::fabs(keys[i])) / kHeadroom;
  if (!wanted) return converged;
  RegisterMatrix<T, N> columns{N, N, transpose<true>(a.tile)}, q{N, N, {}};
  T taus[N] = {};
  factor_qr(team, columns, taus, taus);
  form_q(team, columns, taus, taus, q);
  for_each_element<N, N>([&](int r, int c) {
    longs.tile.at[r][c] = conj(real(columns.tile.at[r][r]) < 0 ? -q.tile.at[c][r] : q.tile.at[c][r]);
  });
  return converged;
}

// One implicit QR step on rows `first` to `last` of an upper bidiagonal matrix. The shift is the smaller singular value
// of the last two rows.
template <class R>
STRIDED_PORTABLE void chase_bidiagonal(R* d, R* e, int first, int last, Givens<R>* left, Givens<R>* right) {
  const R x = std::fabs(d[last - 1]), y = std::fabs(d[last]), square = e[last - 1] * e[last - 1];
  const R shift = 2 * x * y / (std::sqrt((x + y) * (x + y) + square) + std::sqrt((x - y) * (x - y) + square));
  R diagonal = d[first], coupling = e[first];
  R head = (std::fabs(diagonal) - shift) * (std::fabs(diagonal) + shift), bulge = diagonal * coupling;
  STRIDED_ROLLED
  for (int k = first; k < last; ++k) {
    const R below = d[k + 1], next = k + 1 < last ? e[k + 1] : 0;
    R length;
    const Givens<R> g = right[k] = givens(head, bulge, length);
    if (k > first) e[k - 1] = length;
    const R upper = g.c * coupling - g.s * diagonal, lower = g.c * below;
    const Givens<R> h = left[k] = givens(g.c * diagonal + g.s * coupling, g.s * below, length);
    d[k] = length;
    head = h.c * upper + h.s * lower;
    diagonal = h.c * lower - h.s * upper;
    bulge = h.s * next;
    coupling = h.c * next;
  }
  d[last] = diagonal;
  e[last - 1] = head;
}

// Demmel and Kahan's step with no shift. It moves a zero on the diagonal to the end, which a shifted step cannot pass.
template <class R>
STRIDED_PORTABLE void chase_without_shift(R* d, R* e, int first, int last, Givens<R>* left, Givens<R>* right) {
  Givens<R> g{1, 0}, h{1, 0};
  STRIDED_ROLLED
  for (int k = first; k < last; ++k) {
    R length;
    g = right[k] = givens(d[k] * g.c, e[k], length);
    if (k > first) e[k - 1] = h.s * length;
    h = left[k] = givens(h.c * length, d[k + 1] * g.s, d[k]);
  }
  e[last - 1] = d[last] * g.c * h.s;
  d[last] *= g.c * h.c;
}

// In shared memory, through bidiagonal form. The rotations act on square matrices however long `a` is, and the long
// reflectors are applied once, at the end. It ends in a barrier.
template <class Team, class T>
STRIDED_PORTABLE bool factor_svd(Team& team, SharedMatrix<T>& a, Real<T>* values, Real<T>* scratch,
                                 SharedMatrix<T>& shorts, SharedMatrix<T>& longs, bool wanted) {
  using R = Real<T>;
  const Work<T> work(scratch, a.rows);
  R* const off = work.off_diagonal;
  // Shares out the columns of tiles of both square matrices.
  const auto for_each_side = [&](auto visit) {
    const int across = wanted ? a.down() : 0;
    for_each(team, 0, 2 * across, [&](int j) {
      const bool is_long = j >= across;
      const SharedMatrix<T> side{a.rows, a.rows, is_long ? longs.data : shorts.data,
                                 is_long ? longs.pitch : shorts.pitch};
      visit(side, is_long ? j - across : j, is_long);
    });
  };
  if (wanted) assign_identity(team, shorts), assign_identity(team, longs);
  bidiagonalise(team, a, values, work, shorts, wanted);
  // The steps see the bidiagonal matrix transposed, so their left is the long side.
  const bool converged = deflate<1, R>(
      team, a.rows, [&](int i, bool /*strict*/) { return std::fabs(values[i]) + std::fabs(values[i + 1]); },
      [&](int i) -> R& { return off[i]; },
      [&](int first, int last, int /*stalls*/) {
        bool singular = false;
        for_each(team, first, last,
                 [&](int i) { singular |= std::fabs(values[i]) <= kEpsilon<R> * std::fabs(off[i]); });
        singular = holds_for_any_thread(team, singular);
        if (team.rank == 0 && first < last) {
          singular ? chase_without_shift(values, off, first, last, work.left, work.right)
                   : chase_bidiagonal(values, off, first, last, work.left, work.right);
        }
        team.sync();
        for_each_side([&](const SharedMatrix<T>& side, int j, bool is_long) {
          rotate_rows(side, j, is_long ? work.left : work.right, first, last);
        });
      });
  if (wanted) assign(team, shorts, map_within(shorts, [&](int row, int, T x) { return values[row] < 0 ? -x : x; }));
  for_each(team, 0, a.rows, [&](int i) { values[i] = std::fabs(values[i]); });
  team.sync();
  sort_values<true>(team, values, a.rows, work);
  for_each_side([&](const SharedMatrix<T>& side, int j, bool) { exchange_sorted_rows(side, j, a.rows, work); });
  team.sync();
  STRIDED_ROLLED
  for (int k = wanted ? a.rows - 1 : -1; k >= 0; --k) reflect_rows(team, &a.at(k, 0), k, conj(work.taus[k]), longs, 0);
  return converged;
}

}  // namespace strided::small
