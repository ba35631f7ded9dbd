// What the searches for eigenvalues and singular values share: scaling, deflation, sorting and the vectors' phases.
// Vectors are kept as the rows of their matrix's adjoint, because a rotation then mixes two contiguous rows.
#pragma once

#include "strided/linalg/small/algebra/expressions.h"
#include "strided/linalg/small/algebra/rotations.h"
#include "strided/linalg/small/routine.h"

namespace strided::small {

// What a routine reports in its `info`. The results of a matrix that fails are NaN.
enum Status : uint8_t { kConverged, kNotFinite, kDiverged };

// The shapes of a routine's values and of its scratch, for the shorter side of its matrix.
constexpr Shape kSpectrum{Extent::m, Extent::one, Element::real}, kWork{Extent::m, Extent::one, Element::work};
constexpr Shape kShortSquare{Extent::m, Extent::m};

template <class R>
struct Outcome {
  Status status;
  R scale;  // takes the values of the normalised matrix back to those of the given one

  STRIDED_PORTABLE void require(bool converged) { status = converged ? status : kDiverged; }
  STRIDED_PORTABLE R one_or_nan() const { return status == kConverged ? R{1} : static_cast<R>(NAN); }
  STRIDED_PORTABLE R restored(R value) const { return value * one_or_nan() * scale; }
};

// The vectors in an operand of Element::work. Each has an element for every row of the matrix, padded to whole tiles.
template <class T>
struct Work {
  using R = Real<T>;

  R *off_diagonal, *spare;
  int *sources, *pivots;
  T *vector, *taus;
  Givens<R>*left, *right;

  STRIDED_PORTABLE Work(R* start, int rows) {
    constexpr int kTile = tile_order(sizeof(T));
    const auto take = [&, length = (rows + kTile - 1) / kTile * kTile](auto*& part, int reals) {
      part = reinterpret_cast<std::remove_reference_t<decltype(part)>>(start);
      start += reals * length;
    };
    static_assert(kWorkReals == 12);
    take(off_diagonal, 1), take(spare, 1), take(sources, 1), take(pivots, 1);
    take(vector, 2), take(taus, 2), take(left, 2), take(right, 2);
  }
};

// Rows `first` to `last` of a bidiagonal or tridiagonal matrix, during one sweep. Every thread of a team finds the
// sweep's rotations, which costs no more than waiting for one to, and can apply each as it comes. They all read a copy,
// and one of them writes the result.
template <class R>
class Band {
 public:
  // A barrier must follow it.
  template <class Team, class T>
  STRIDED_PORTABLE Band(const Team& team, R* diagonal, const Work<T>& work, int first_row, int last_row)
      : first(first_row),
        last(last_row),
        writes(team.rank == 0),
        diagonal_(diagonal),
        off_(work.off_diagonal),
        copy_(reinterpret_cast<R*>(work.vector)) {
    // NOLINTBEGIN(bugprone-implicit-widening-of-multiplication-result): offsets in shared memory have 32 bits.
    for_each(team, first, last + 1,
             [&](int i) { copy_[2 * i] = diagonal[i], copy_[2 * i + 1] = i < last ? off_[i] : 0; });
  }

  STRIDED_PORTABLE R diagonal(int i) const { return copy_[2 * i]; }
  STRIDED_PORTABLE R off(int i) const { return copy_[2 * i + 1]; }
  // NOLINTEND(bugprone-implicit-widening-of-multiplication-result)

  STRIDED_PORTABLE void set_diagonal(int i, R value) const {
    if (writes) diagonal_[i] = value;
  }

  // The element above row i.
  STRIDED_PORTABLE void set_off_above(int i, R value) const {
    if (writes && i > first) off_[i - 1] = value;
  }

  int first, last;
  bool writes;

 private:
  R *diagonal_, *off_, *copy_;
};

// Scales the matrix by a power of two so that its largest element is near 1. One that is not finite becomes zeros, so
// that every iteration ends. It ends in a barrier.
template <class Team, class M, class T = ValueOf<M>, class R = Real<T>>
STRIDED_PORTABLE Outcome<R> normalise(Team& team, M& a) {
  R largest = 0;
  for_each_tile(team, a.down(), a.across(), [&](int i, int j) {
    const auto tile = a.get(i, j);
    for_each_element<BlockOf<M>::kRows, BlockOf<M>::kColumns>(
        [&](int r, int c) { largest = max_or_nan(largest, largest_part(tile.at[r][c])); });
  });
  largest = team.reduce(largest, Largest{});
  const bool finite = std::isfinite(largest);
  const R factor = power_of_two<R>(-exponent_of(largest));
  assign(team, a, map(a, [=](Position, T x) { return finite ? x * factor : T{}; }));
  return {finite ? kConverged : kNotFinite, power_of_two<R>(exponent_of(largest))};
}

// Makes the matrix Hermitian from its lower triangle. It ends in a barrier.
template <class Team, class M, class T = ValueOf<M>>
STRIDED_PORTABLE void mirror_lower(const Team& team, M& a) {
  assign_mirrored(team, a, [&](int i, int j) {
    return map(a, [](Position p, T x) { return p.on_diagonal() ? T{real(x)} : x; }).get(i, j);
  });
}

// Drives a QR iteration on a normalised matrix. `off(i)` refers to the element that couples rows i and i + 1, which is
// set to zero once it is negligible beside scale(i, whether there is time to be strict). sweep(first, last, stalls)
// works on the last block of more than kFinalOrder rows, which has had `stalls` sweeps, and shows the team its changes.
// A team that has finished is given first == last. Returns whether it converged.
template <int kFinalOrder, class R, class Team, class Scale, class Off, class Sweep>
STRIDED_PORTABLE bool deflate(Team& team, int order, Scale scale, Off off, Sweep sweep) {
  constexpr int kPatience = 8, kMostStalls = 300;
  const auto latest = [](int a, int b) { return greater(a, b); };
  bool converged = true;
  STRIDED_ROLLED
  for (int last = order - 1, stalls = 0;; ++stalls) {
    // Small values are resolved well below the norm's rounding error, unless that holds the iteration up.
    const int rounds = stalls / kPatience;
    const R tolerance = kEpsilon<R> / 2 * static_cast<R>(1 + rounds);
    const R floor = rounds == 0 ? tolerance * tolerance : tolerance;
    for_each(team, 0, last, [&](int i) {
      if (abs1(off(i)) <= tolerance * scale(i, rounds == 0) + floor) off(i) = {};
    });
    if (kFinalOrder > 1) team.sync();
    int end = 0, first = 0;
    for_each(team, kFinalOrder - 1, last, [&](int i) {
      if (!is_zero(off(i)) && !is_zero(off(i + 1 - kFinalOrder))) end = i + 1;
    });
    end = team.reduce(end, latest);
    stalls = end == last ? stalls : 0;
    converged &= end == 0 || stalls < kMostStalls;
    last = converged ? end : 0;
    if (!team.any(last > 0)) return converged;
    for_each(team, 0, last, [&](int i) { first = is_zero(off(i)) ? i + 1 : first; });
    sweep(team.reduce(first, latest), last, stalls);
  }
}

// Sorts the values, and leaves in work.pivots the exchanges of rows that do the same. It ends in a barrier.
template <bool kDescending, class Team, class T>
STRIDED_PORTABLE void sort_values(const Team& team, Real<T>* values, int count, const Work<T>& work) {
  for_each(team, 0, count, [&](int i) {
    const Real<T> own = values[i];
    int place = 0;
    for_each(Solo{}, 0, count, [&](int j) {
      place += static_cast<int>((kDescending ? values[j] > own : values[j] < own) | ((values[j] == own) & (j < i)));
    });
    work.sources[place] = i;
    work.off_diagonal[place] = own;
  });
  team.sync();
  for_each(team, 0, count, [&](int i) {
    // An earlier exchange may have moved the row on.
    int source = work.sources[i];
    while (source < i) source = work.sources[source];
    work.pivots[i] = source;
    values[i] = work.off_diagonal[i];
  });
  team.sync();
}

template <class T>
STRIDED_PORTABLE void exchange_sorted_rows(const SharedMatrix<T>& x, int j, int count, const Work<T>& work) {
  for_each(Solo{}, 0, count, [&](int i) { x.swap_rows(i, work.pivots[i], j); });
}

// Sorts the keys in ascending order, and the rows of the tiles with them. Equal keys keep their order.
template <class R, int N, class... Tiles>
STRIDED_PORTABLE void sort_rows(R (&keys)[N], Tiles&... tiles) {
  for_each_element<N, N>([&](int pass, int i) {
    if (pass + i + 1 >= N) return;
    const bool wanted = keys[i + 1] < keys[i];
    const auto exchange = [wanted](auto& a, auto& b) {
      const auto first = a, second = b;
      a = wanted ? second : first;
      b = wanted ? first : second;
    };
    exchange(keys[i], keys[i + 1]);
    STRIDED_UNROLL
    for (int c = 0; c < N; ++c) (exchange(tiles.at[i][c], tiles.at[i + 1][c]), ...);
  });
}

// For each row of one band of tiles, the unit factor that makes its first largest element real and positive.
template <class T, int kRows>
class Phases {
 public:
  template <class M>
  STRIDED_PORTABLE Phases(const M& m, int band, Real<T> weight) : band_(band) {
    Real<T> largest[kRows];
    STRIDED_UNROLL
    for (int r = 0; r < kRows; ++r) largest[r] = 0, factors_[r] = T{1}, columns_[r] = -1;
    for_each(Solo{}, 0, band < m.down() ? m.across() : 0, [&](int j) {
      const auto tile = m.get(band, j);
      for_each_element<kRows, kRows>([&](int r, int c) {
        const bool leads = abs_squared(tile.at[r][c]) > largest[r];
        largest[r] = leads ? abs_squared(tile.at[r][c]) : largest[r];
        factors_[r] = leads ? conj(tile.at[r][c]) : factors_[r];
        columns_[r] = leads ? j * kRows + c : columns_[r];
      });
    });
    STRIDED_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const T z = factors_[r];
      factors_[r] = kIsComplex<T> ? z * (inverse_sqrt(abs_squared(z)) * weight) : T{real(z) < 0 ? -weight : weight};
    }
  }

  // If they were found in this matrix, the largest elements lose what rounding leaves of their imaginary parts.
  template <class M>
  STRIDED_PORTABLE void apply(M& m, bool own) const {
    const auto turned = map(m, [&](Position p, T x) {
      const T z = x * factors_[p.r];
      return kIsComplex<T> && own && p.j * kRows + p.c == columns_[p.r] ? T{real(z)} : z;
    });
    for_each(Solo{}, 0, band_ < m.down() ? m.across() : 0, [&](int j) { m.set(band_, j, turned.get(band_, j)); });
  }

 private:
  int band_, columns_[kRows];
  T factors_[kRows];
};

template <class M>
using PhasesOf = Phases<ValueOf<M>, BlockOf<M>::kRows>;

// f(row, column, element), and zero in the padding.
template <class A, class F, class T = ValueOf<A>>
STRIDED_PORTABLE auto map_within(const A& a, F f) {
  return map(a, [f, rows = a.rows, columns = a.columns](Position p, T x) {
    const int column = p.j * BlockOf<A>::kColumns + p.c;
    return p.row < rows && column < columns ? f(p.row, column, x) : T{};
  });
}

// As `assign`, for a source whose tile (i, j) may depend on tile (j, i) of `out` too.
template <class Team, class Out, class Source>
STRIDED_PORTABLE void assign_in_pairs(const Team& team, Out& out, const Source& source) {
  for_each_lower_tile(team, out.down(), [&](int i, int j) {
    const auto below = source.get(i, j);
    if (i != j) out.set(j, i, source.get(j, i));
    out.set(i, j, below);
  });
  team.sync();
}

template <class T>
STRIDED_PORTABLE T divided(T x, Real<T> divisor) {
  const Denominator<Real<T>> by(divisor);
  return by_parts(x, [&](Real<T> part) { return by.quotient(part); });
}

// The gradient of a complex decomposition exists only for a loss that ignores the vectors' phases. Torch allows the
// derivative with respect to a phase to be this large.
constexpr float kPhaseTolerance = 1e-2F;

template <class Team>
STRIDED_PORTABLE bool holds_for_any_thread(Team& team, bool flag) {
  return team.reduce(static_cast<int>(flag), [](int a, int b) { return a | b; }) != 0;
}

}  // namespace strided::small
