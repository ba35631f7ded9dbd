// The singular value decomposition of a wide matrix: a = shorts^H diag(values) longs, in descending order. The rows of
// `shorts` and `longs` are the vectors of the shorter and the longer side, and `longs` may have rows to spare, which
// complete the basis. `longs` may be `a` itself. The matrix is normalised, and the vectors are computed only if they
// are `wanted`. Each function says if it converged.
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

// One implicit QR step on an upper bidiagonal matrix. The shift is the smaller singular value of the last two rows. It
// calls rotate(k, left rotation, right rotation) for each k.
template <class R, class Rotate>
STRIDED_PORTABLE void chase_bidiagonal(const Band<R>& band, Rotate rotate) {
  const int last = band.last;
  const R x = std::fabs(band.diagonal(last - 1)), y = std::fabs(band.diagonal(last));
  const R square = abs_squared(band.off(last - 1));
  const R sum = (x + y) * (x + y) + square, difference = (x - y) * (x - y) + square;
  const R shift = 2 * x * y * reciprocal(sum * inverse_sqrt(sum) + difference * inverse_sqrt(difference));
  R diagonal = band.diagonal(band.first), coupling = band.off(band.first);
  R head = (std::fabs(diagonal) - shift) * (std::fabs(diagonal) + shift), bulge = diagonal * coupling;
  // These are squares, of which only the ratio counts.
  const R factor = normaliser(greater(std::fabs(head), std::fabs(bulge)));
  head *= factor, bulge *= factor;
  STRIDED_ROLLED
  for (int k = band.first; k < last; ++k) {
    const R below = band.diagonal(k + 1), next = band.off(k + 1);
    R above, length;
    const Givens<R> g = givens(head, bulge, above);
    const R upper = g.c * coupling - g.s * diagonal, lower = g.c * below;
    const Givens<R> h = givens(g.c * diagonal + g.s * coupling, g.s * below, length);
    band.set_off_above(k, above);
    band.set_diagonal(k, length);
    rotate(k, h, g);
    head = h.c * upper + h.s * lower;
    diagonal = h.c * lower - h.s * upper;
    bulge = h.s * next;
    coupling = h.c * next;
  }
  band.set_diagonal(last, diagonal);
  band.set_off_above(last, head);
}

// Demmel and Kahan's step with no shift. It moves a zero on the diagonal to the end, which a shifted step cannot pass.
template <class R, class Rotate>
STRIDED_PORTABLE void chase_without_shift(const Band<R>& band, Rotate rotate) {
  Givens<R> g{1, 0}, h{1, 0};
  STRIDED_ROLLED
  for (int k = band.first; k < band.last; ++k) {
    R length, diagonal;
    g = givens(band.diagonal(k) * g.c, band.off(k), length);
    band.set_off_above(k, h.s * length);
    h = givens(h.c * length, band.diagonal(k + 1) * g.s, diagonal);
    band.set_diagonal(k, diagonal);
    rotate(k, h, g);
  }
  band.set_off_above(band.last, band.diagonal(band.last) * g.c * h.s);
  band.set_diagonal(band.last, band.diagonal(band.last) * (g.c * h.c));
}

// In shared memory, through bidiagonal form. The long vectors are formed in the place of `a`, so that is where `longs`
// has to start. It ends in a barrier.
template <class Team, class T>
STRIDED_PORTABLE bool factor_svd(Team& team, SharedMatrix<T>& a, Real<T>* values, Real<T>* scratch,
                                 SharedMatrix<T>& shorts, SharedMatrix<T>& longs, bool wanted) {
  using R = Real<T>;
  const Work<T> work(scratch, a.rows);
  R* const off = work.off_diagonal;
  // Both sides' columns of tiles are numbered together, the short side's first.
  const int columns = wanted ? a.down() + a.across() : 0;
  const auto on_column = [&](int j, auto visit) {
    const bool is_long = j >= a.down();
    const SharedMatrix<T> side{a.rows, a.rows, is_long ? a.data : shorts.data, is_long ? a.pitch : shorts.pitch};
    visit(side, is_long ? j - a.down() : j, is_long);
  };
  const auto for_each_column = [&](int from, auto visit) {
    for_each(team, from, columns, [&](int j) { on_column(j, visit); });
  };
  if (wanted) assign_identity(team, shorts);
  bidiagonalise(team, a, values, work, shorts, wanted);
  if (wanted) form_rows(team, longs, a.rows, work.taus);
  // The steps see the bidiagonal matrix transposed, so their left is the long side.
  const bool converged = deflate<1, R>(
      team, a.rows, [&](int i, bool /*strict*/) { return std::fabs(values[i]) + std::fabs(values[i + 1]); },
      [&](int i) -> R& { return off[i]; },
      [&](int first, int last, int /*stalls*/) {
        bool singular = false;
        for_each(team, first, last,
                 [&](int i) { singular |= std::fabs(values[i]) <= kEpsilon<R> * std::fabs(off[i]); });
        const Band<R> band(team, values, work, first, last);
        singular = holds_for_any_thread(team, singular);
        on_column(team.rank, [&](const SharedMatrix<T>& side, int j, bool is_long) {
          if (first >= last) return;
          SweptColumn<T> own(side, j, first, last, team.rank >= columns);
          const auto rotate = [&](int k, Givens<R> left, Givens<R> right) {
            own.rotate(k, {is_long ? left.c : right.c, is_long ? left.s : right.s});
            if (band.writes) work.left[k] = left, work.right[k] = right;
          };
          singular ? chase_without_shift(band, rotate) : chase_bidiagonal(band, rotate);
          own.finish();
        });
        team.sync();
        for_each_column(team.size, [&](const SharedMatrix<T>& side, int j, bool is_long) {
          rotate_rows(side, j, is_long ? work.left : work.right, first, last);
        });
      });
  if (wanted) assign(team, shorts, map_within(shorts, [&](int row, int, T x) { return values[row] < 0 ? -x : x; }));
  for_each(team, 0, a.rows, [&](int i) { values[i] = std::fabs(values[i]); });
  team.sync();
  sort_values<true>(team, values, a.rows, work);
  for_each_column(0, [&](const SharedMatrix<T>& side, int j, bool) { exchange_sorted_rows(side, j, a.rows, work); });
  team.sync();
  return converged;
}

}  // namespace strided::small
