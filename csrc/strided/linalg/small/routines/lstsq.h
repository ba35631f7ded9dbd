// Least squares, and its gradient.
#pragma once

#include "strided/linalg/small/algebra/lq.h"
#include "strided/linalg/small/algebra/svd.h"
#include "strided/linalg/small/skeleton/tiers.h"

namespace strided::small {

constexpr Shape kShortSides{Extent::m, Extent::sides};

// The least-squares solution of least norm, for a wide A. A wide system A x = b gives ShortB and takes LongX. A tall
// one, whose matrix is A^H, gives LongB and takes ShortX.
//
// The rank is judged after A's rows have been scaled alike, so a matrix that is merely badly scaled is solved in full.
// Such scaling changes the solution of least norm, so a deficient matrix is factored again.
struct Lstsq {
  // The option that takes the rank to be full, as LAPACK's gels does.
  static constexpr int kFullRank = 1;

  enum { A, ShortB, LongB, ShortX, LongX, Middle, Values, Shorts, Longs, Scratch };
  static constexpr Operand kOperands[] = {input(kRectangle),
                                          input(kShortSides),
                                          input(kSides),
                                          output(kShortSides).in_place_of(ShortB),
                                          output(kSides).in_place_of(LongB),
                                          scratch(kShortSides),
                                          scratch(kSpectrum),
                                          scratch(kShortSquare),
                                          scratch(kRectangle),
                                          scratch(kWork)};
  static constexpr Traits kTraits{.name = "lstsq", .thread_bytes = 0, .independent_sides = true};

  // The computed singular values of a singular matrix are below this share of the largest.
  template <class R>
  static constexpr R kNoise = 4 * kEpsilon<R>;

  template <class Team>
  static STRIDED_PORTABLE void run(Team& team) {
    using T = typename Team::Value;
    using R = Real<T>;
    auto a = input<A>(team), short_sides = input<ShortB>(team), long_sides = input<LongB>(team);
    auto middle = workspace<Middle>(team), l = workspace<Shorts>(team), q = workspace<Longs>(team);
    const Work<T> work(array<Scratch>(team), a.rows);
    for_each(team, 0, a.rows, [&](int i) {
      R largest = 0;
      for_each(Solo{}, 0, a.across(), [&](int j) {
        const auto line = a.row(i, j);
        for (const T& z : line.at) largest = greater(largest, largest_part(z));
      });
      work.spare[i] = power_of_two<R>(-exponent_of(largest));
    });
    team.sync();
    const auto by_row = [&](int i, int, T z) { return z * work.spare[i]; };
    assign(team, a, map_within(a, by_row));
    // A team that has no item works on zeros, and must not send the others the slow way.
    const R norm = frobenius_norm(team, a);
    const auto unless_null = [&](Position, T z) { return norm == 0 ? T{} : z; };
    factor_lq(team, a, l, q, work.taus);
    if (is_given<LongB>(team)) {
      assign(team, middle, product(q, long_sides));
      solve_triangular<Triangle::upper>(team, adjoint(l), middle);
      assign(team, short_sides, map(map_within(middle, by_row), unless_null));
    } else {
      assign(team, middle, map_within(short_sides, by_row));
      solve_triangular<Triangle::lower>(team, l, middle);
      assign(team, long_sides, map(product(adjoint(q), middle), unless_null));
    }
    if (has_option(team, kFullRank)) return;
    const bool solved = invert_lq(team, l, q, norm, R{0}, kNoise<R>) | (norm == 0);
    if (team.any(!solved)) solve_by_svd(team, solved);
  }

 private:
  // A's rows have been scaled. A team whose system is `solved` only keeps step with the others.
  template <class Team>
  static STRIDED_PORTABLE void solve_by_svd(Team& team, bool solved) {
    using T = typename Team::Value;
    using R = Real<T>;
    auto a = input<A>(team), short_sides = input<ShortB>(team), long_sides = input<LongB>(team);
    auto middle = workspace<Middle>(team), shorts = workspace<Shorts>(team), kept = workspace<Longs>(team);
    R *values = array<Values>(team), *scales = Work<T>(array<Scratch>(team), a.rows).spare;
    int rank = a.rows;
    Outcome<R> outcome{kConverged, 1};
    STRIDED_ROLLED
    for (bool again = false;; again = true) {
      const Outcome<R> latest = normalise(team, a);
      outcome = {greater(outcome.status, latest.status), outcome.scale * latest.scale};
      outcome.require(factor_svd(team, a, values, array<Scratch>(team), shorts, a, true));
      while (rank > 0 && !(values[rank - 1] > kNoise<R> * values[0])) --rank;
      if (again || !team.any(0 < rank && rank < a.rows)) break;
      assign(team, kept, map_within(a, [&](int i, int, T z) { return i < rank ? z * values[i] : T{}; }));
      assign(team, a, map_within(product(adjoint(shorts), kept), [&](int i, int, T z) {
               return rank < a.rows ? divided(z, scales[i]) : z;
             }));
      for_each(team, 0, rank < a.rows ? a.rows : 0, [&](int i) { scales[i] = 1; });
    }
    const auto by_row = [&](int i, int, T z) { return z * scales[i]; };
    const auto invert = [&](int i, int, T z) {
      return (i < rank ? divided(z, values[i]) : T{}) * (outcome.one_or_nan() / outcome.scale);
    };
    set_writable(short_sides, !solved), set_writable(long_sides, !solved);
    if (is_given<LongB>(team)) {
      assign(team, middle, map_within(product(a, long_sides), invert));
      assign(team, short_sides, map_within(product(adjoint(shorts), middle), by_row));
    } else {
      assign(team, short_sides, map_within(short_sides, by_row));
      assign(team, middle, map_within(product(shorts, short_sides), invert));
      assign(team, long_sides, product(adjoint(a), middle));
    }
  }
};

// The gradient of x = P b, where P is the pseudoinverse of A^H, which may have any shape:
//   db = P^H dx,  dA = P db (b - A^H x)^H - x db^H + (dx - P A^H dx) (P^H x)^H.
struct LstsqGrad {
  enum { A, P, B, DX, X, Short, Long, Back, DA, DB };
  static constexpr Operand kOperands[] = {input(kRectangle),
                                          input(kRectangle),
                                          input(kSides),
                                          input(kShortSides),
                                          scratch(kShortSides),
                                          scratch(kShortSides),
                                          scratch(kSides),
                                          scratch(kSides),
                                          output(kRectangle).in_place_of(A),
                                          output(kSides).in_place_of(Back)};
  static constexpr Traits kTraits{"lstsq_grad", 0};

  template <class Team>
  static STRIDED_PORTABLE void run(Team& team) {
    auto a = input<A>(team), p = input<P>(team), b = input<B>(team), dx = input<DX>(team);
    auto x = workspace<X>(team), shorts = workspace<Short>(team), longs = workspace<Long>(team);
    auto db = workspace<Back>(team);
    assign(team, db, product(adjoint(p), dx));
    if (!is_given<DA>(team)) return;
    assign(team, x, product(p, b));
    assign(team, shorts, product(p, db));
    assign(team, b, b - product(adjoint(a), x));
    assign(team, longs, product(adjoint(a), dx));
    assign(team, dx, dx - product(p, longs));
    assign(team, longs, product(adjoint(p), x));
    assign(team, a, product(shorts, adjoint(b)) - product(x, adjoint(db)) + product(dx, adjoint(longs)));
  }
};

}  // namespace strided::small
