// QR by Householder reflections, with the signs and the storage of LAPACK's geqrf.
#pragma once

#include "strided/linalg/small/algebra/expressions.h"

namespace strided::small {

// H = I - tau v v^H, where v starts with 1 and H^H takes a column (head, tail) to (beta, 0) with beta real.
template <class T>
class Reflector {
 public:
  using R = Real<T>;

  // `largest` is that of the tail's parts. Squares are summed after scaling, so that they neither overflow nor vanish.
  STRIDED_PORTABLE Reflector(T head, R largest)
      : exponent_(exponent_of(max_or_nan(largest, largest_part(head)))),
        identity_(largest == 0 && imag(head) == 0),
        head_(head) {}

  STRIDED_PORTABLE T scaled(T element) const { return element * power_of_two<R>(-exponent_); }

  // From the sum of abs_squared(scaled(element)) over the tail.
  STRIDED_PORTABLE void finish(R squares) {
    const T head = scaled(head_);
    const R norm = identity_ ? R{1} : -std::copysign(std::sqrt(abs_squared(head) + squares), real(head));
    const T gap = identity_ ? T{1} : head - T{norm};
    tau = identity_ ? T{} : by_parts(-gap, [&](R part) { return part / norm; });
    beta = identity_ ? head_ : T{norm * power_of_two<R>(exponent_)};
    inverse_gap_ = kIsComplex<T> ? conj(gap) * (1 / abs_squared(gap)) : T{1 / real(gap)};
  }

  // The element of v in the place of one of the tail.
  STRIDED_PORTABLE T vector_element(T element) const { return scaled(element) * inverse_gap_; }

  T tau{}, beta{};

 private:
  int exponent_;
  bool identity_;
  T head_, inverse_gap_{};
};

// x = (I - tau v v^H) x from column `first` on, where v is stored under element (k, k) of `vectors`.
template <class T, int N>
STRIDED_PORTABLE void reflect(const Tile<T, N, N>& vectors, int k, T tau, Tile<T, N, N>& x, int first) {
  STRIDED_UNROLL
  for (int c = 0; c < N; ++c) {
    if (c < first) continue;
    T dot = x.at[k][c];
    STRIDED_UNROLL
    for (int r = k + 1; r < N; ++r) add_product(dot, conj(vectors.at[r][k]), x.at[r][c]);
    dot = dot * -tau;
    x.at[k][c] = x.at[k][c] + dot;
    STRIDED_UNROLL
    for (int r = k + 1; r < N; ++r) add_product(x.at[r][c], vectors.at[r][k], dot);
  }
}

// Leaves R in the upper triangle and the reflectors below it. The padding's reflectors are the identity.
template <class T, int N>
STRIDED_PORTABLE void factor_qr(const Solo& /*team*/, RegisterMatrix<T, N>& matrix, T* taus, T* /*vector*/) {
  Tile<T, N, N>& a = matrix.tile;
  STRIDED_UNROLL
  for (int k = 0; k < N; ++k) {
    Real<T> largest = 0, squares = 0;
    STRIDED_UNROLL
    for (int r = k + 1; r < N; ++r) largest = max_or_nan(largest, largest_part(a.at[r][k]));
    Reflector<T> h(a.at[k][k], largest);
    STRIDED_UNROLL
    for (int r = k + 1; r < N; ++r) squares += abs_squared(h.scaled(a.at[r][k]));
    h.finish(squares);
    STRIDED_UNROLL
    for (int r = k + 1; r < N; ++r) a.at[r][k] = h.vector_element(a.at[r][k]);
    a.at[k][k] = h.beta;
    taus[k] = h.tau;
    reflect(a, k, conj(h.tau), a, k + 1);
  }
}

template <class T, int N>
STRIDED_PORTABLE void form_q(const Solo& team, const RegisterMatrix<T, N>& a, const T* taus, T* /*vector*/,
                             RegisterMatrix<T, N>& q) {
  assign_identity(team, q);
  STRIDED_UNROLL
  for (int k = N - 1; k >= 0; --k) reflect(a.tile, k, taus[k], q.tile, k);
}

// x = (I - tau v v^H) x from row k and column `first` on. The column v is zero above row k, from the top of its tile.
// Adjacent lanes share each column of tiles. It ends in a barrier.
template <class Team, class T>
STRIDED_PORTABLE void reflect(const Team& team, const T* v, int k, T tau, const SharedMatrix<T>& x, int first) {
  using Row = typename SharedMatrix<T>::Row;
  constexpr int kTile = SharedMatrix<T>::kTile;
  const int first_row = k / kTile, first_tile = first / kTile, down = x.down(), across = x.across();
  const int bits =
      greater(0, lesser(lesser(5, log2_up(down - first_row)), log2_up(team.size) - log2_up(across - first_tile)));
  const int lanes = 1 << bits, top = first_row + (team.rank & (lanes - 1));
  const auto band_of_v = [&](int i) {
    const Row line = reinterpret_cast<const Row*>(v)[i];
    Tile<T, kTile, 1> column;
    for_each_element<kTile, 1>([&](int r, int c) { column.at[r][c] = line.at[r]; });
    return column;
  };
  const auto add = [](Tile<T, 1, kTile> a, const Tile<T, 1, kTile>& b) {
    for_each_element<1, kTile>([&](int r, int c) { a.at[r][c] = a.at[r][c] + b.at[r][c]; });
    return a;
  };
  STRIDED_ROLLED
  for (int start = first_tile; start < across; start += team.size >> bits) {
    const int j = start + (team.rank >> bits), end = j < across ? down : 0;
    Tile<T, 1, kTile> dots{};
    STRIDED_ROLLED
    for (int i = top; i < end; i += lanes) accumulate(dots, transpose<true>(band_of_v(i)), x.get(i, j));
    dots = team.reduce_lanes(dots, add, lanes);
    for_each_element<1, kTile>(
        [&](int r, int c) { dots.at[r][c] = j * kTile + c < first ? T{} : dots.at[r][c] * tau; });
    STRIDED_ROLLED
    for (int i = top; i < end; i += lanes) {
      auto tile = x.get(i, j);
      accumulate<-1>(tile, band_of_v(i), dots);
      x.set(i, j, tile);
    }
  }
  team.sync();
}

// Sets what reflect() reads of v, from tail(row) for the rows of `a` below k. It ends in a barrier.
template <class Team, class T, class Tail>
STRIDED_PORTABLE void set_reflector(const Team& team, T* v, const SharedMatrix<T>& a, int k, Tail tail) {
  constexpr int kTile = SharedMatrix<T>::kTile;
  for_each(team, k / kTile * kTile, a.down() * kTile,
           [&](int row) { v[row] = row > k && row < a.rows ? tail(row) : T{Real<T>(row == k)}; });
  team.sync();
}

// `vector` has room for a column of whole tiles. It ends in a barrier.
template <class Team, class T>
STRIDED_PORTABLE void factor_qr(Team& team, const SharedMatrix<T>& a, T* taus, T* vector) {
  STRIDED_ROLLED
  for (int k = 0; k < lesser(a.rows, a.columns); ++k) {
    const T head = a.at(k, k);
    Real<T> largest = 0, squares = 0;
    for_each(team, k + 1, a.rows, [&](int row) {
      vector[row] = a.at(row, k);
      largest = max_or_nan(largest, largest_part(vector[row]));
    });
    Reflector<T> h(head, team.reduce(largest, Largest{}));
    for_each(team, k + 1, a.rows, [&](int row) { squares += abs_squared(h.scaled(vector[row])); });
    h.finish(team.reduce(squares, Sum{}));
    if (team.rank == 0) {
      a.at(k, k) = h.beta;
      taus[k] = h.tau;
    }
    set_reflector(team, vector, a, k, [&](int row) { return a.at(row, k) = h.vector_element(vector[row]); });
    reflect(team, vector, k, conj(h.tau), a, k + 1);
  }
}

// The first columns of the product of the reflectors. It ends in a barrier.
template <class Team, class T>
STRIDED_PORTABLE void form_q(const Team& team, const SharedMatrix<T>& a, const T* taus, T* vector, SharedMatrix<T>& q) {
  assign_identity(team, q);
  STRIDED_ROLLED
  for (int k = lesser(a.rows, a.columns) - 1; k >= 0; --k) {
    set_reflector(team, vector, a, k, [&](int row) { return a.at(row, k); });
    reflect(team, vector, k, taus[k], q, k);
  }
}

}  // namespace strided::small
