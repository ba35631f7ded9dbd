// The pseudoinverse of a wide matrix and its gradient, and least squares. The caller passes the adjoint of a tall one.
#pragma once

#include "strided/linalg/small/algebra/svd.h"
#include "strided/linalg/small/skeleton/tiers.h"

namespace strided::small {

// X is the adjoint of the pseudoinverse. A singular value counts if it exceeds both Atol, and Rtol times the largest.
struct Pinv {
  // The option that reads only the lower triangle.
  static constexpr int kHermitian = 1;

  enum { A, Atol, Rtol, X, Info, Values, Shorts, Longs, Scratch };
  static constexpr Operand kOperands[] = {
      input(kRectangle), input(kRealScalar), input(kRealScalar),    output(kRectangle).in_place_of(A),
      output(kInfo),     scratch(kSpectrum), scratch(kShortSquare), scratch(kRectangle),
      scratch(kWork)};
  static constexpr Traits kTraits{.name = "pinv", .thread_bytes = 256, .iterates = true};

  template <class Team>
  static STRIDED_PORTABLE void run(Team& team) {
    using T = typename Team::Value;
    using R = Real<T>;
    auto a = input<A>(team), shorts = workspace<Shorts>(team), longs = workspace<Longs>(team);
    R* values = array<Values>(team);
    if (has_option(team, kHermitian)) mirror_lower(team, a);
    auto outcome = normalise(team, a);
    outcome.require(factor_svd(team, a, values, array<Scratch>(team), shorts, longs, true));
    const R atol = *array<Atol>(team), usual_rtol = atol > 0 ? 0 : kEpsilon<R> * static_cast<R>(a.columns);
    const R least = greater(atol / outcome.scale, (is_given<Rtol>(team) ? *array<Rtol>(team) : usual_rtol) * values[0]);
    assign(team, longs,
           map_within(longs, [&](int i, int, T z) { return values[i] > least ? divided(z, values[i]) : T{}; }));
    assign(team, a, scaled(product(adjoint(shorts), longs), outcome.one_or_nan() / outcome.scale));
    give<X>(team, a);
    give_scalar<Info>(team, outcome.status);
  }
};

// With K = dX X^H, dA = (K - K^H - A X^H K) X + X X^H (dX - K A).
struct PinvGrad {
  enum { A, X, DX, DA, K, Gram, Left };
  static constexpr Operand kOperands[] = {
      input(kRectangle),     input(kRectangle),     input(kRectangle),    output(kRectangle).in_place_of(A),
      scratch(kShortSquare), scratch(kShortSquare), scratch(kShortSquare)};
  static constexpr Traits kTraits{"pinv_grad", 128};

  template <class Team>
  static STRIDED_PORTABLE void run(Team& team) {
    auto a = input<A>(team), x = input<X>(team), dx = input<DX>(team);
    auto k = workspace<K>(team), gram = workspace<Gram>(team), left = workspace<Left>(team);
    assign(team, k, product(dx, adjoint(x)));
    assign(team, dx, dx - product(k, a));
    assign(team, gram, product(a, adjoint(x)));
    assign(team, left, k - adjoint(k) - product(gram, k));
    assign(team, gram, product(x, adjoint(x)));
    assign(team, a, product(left, x) + product(gram, dx));
    give<DA>(team, a);
  }
};

// The least-squares solution of least norm. A wide system A x = b gives ShortB and takes LongX. A tall one, whose
// matrix is A^H, gives LongB and takes ShortX.
//
// The rank is judged after A's rows have been scaled alike, so a matrix that is merely badly scaled is solved in full,
// as QR would solve it. Such scaling changes the solution of least norm, so a deficient matrix is factored again.
struct Lstsq {
  static constexpr Shape kShortSides{Extent::m, Extent::sides};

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
  static constexpr Traits kTraits{.name = "lstsq", .thread_bytes = 0, .independent_sides = true, .iterates = true};

  template <class Team>
  static STRIDED_PORTABLE void run(Team& team) {
    using T = typename Team::Value;
    using R = Real<T>;
    // The computed singular values of a singular matrix are below this share of the largest.
    constexpr R kNoise = 4 * kEpsilon<R>;
    auto a = input<A>(team), short_sides = input<ShortB>(team), long_sides = input<LongB>(team);
    auto middle = workspace<Middle>(team), shorts = workspace<Shorts>(team), longs = workspace<Longs>(team);
    R *values = array<Values>(team), *scales = Work<T>(array<Scratch>(team), a.rows).spare;
    for_each(team, 0, a.rows, [&](int i) {
      R largest = 0;
      for_each(Solo{}, 0, a.across(), [&](int j) {
        const auto line = a.row(i, j);
        for (const T& z : line.at) largest = greater(largest, largest_part(z));
      });
      scales[i] = power_of_two<R>(-exponent_of(largest));
    });
    team.sync();
    const auto by_row = [&](int i, int, T z) { return z * scales[i]; };
    assign(team, a, map_within(a, by_row));
    int rank = a.rows;
    Outcome<R> outcome{kConverged, 1};
    STRIDED_ROLLED
    for (bool again = false;; again = true) {
      const Outcome<R> latest = normalise(team, a);
      outcome = {greater(outcome.status, latest.status), outcome.scale * latest.scale};
      outcome.require(factor_svd(team, a, values, array<Scratch>(team), shorts, longs, true));
      while (rank > 0 && !(values[rank - 1] > kNoise * values[0])) --rank;
      // A team that has no item works on zeros, and must not make the others go round again.
      if (again || !team.any(0 < rank && rank < a.rows)) break;
      assign(team, longs, map_within(longs, [&](int i, int, T z) { return i < rank ? z * values[i] : T{}; }));
      assign(team, a, map_within(product(adjoint(shorts), longs), [&](int i, int, T z) {
               return rank < a.rows ? divided(z, scales[i]) : z;
             }));
      for_each(team, 0, rank < a.rows ? a.rows : 0, [&](int i) { scales[i] = 1; });
    }
    const auto invert = [&](int i, int, T z) {
      return (i < rank ? divided(z, values[i]) : T{}) * (outcome.one_or_nan() / outcome.scale);
    };
    if (is_given<LongB>(team)) {
      assign(team, middle, map_within(product(longs, long_sides), invert));
      assign(team, short_sides, map_within(product(adjoint(shorts), middle), by_row));
    } else {
      assign(team, short_sides, map_within(short_sides, by_row));
      assign(team, middle, map_within(product(shorts, short_sides), invert));
      assign(team, long_sides, product(adjoint(longs), middle));
    }
  }
};

}  // namespace strided::small
