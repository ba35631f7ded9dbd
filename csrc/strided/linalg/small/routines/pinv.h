// The pseudoinverse of a wide matrix and its gradient. The caller passes the adjoint of a tall one.
#pragma once

#include "strided/linalg/small/algebra/lq.h"
#include "strided/linalg/small/algebra/svd.h"
#include "strided/linalg/small/skeleton/tiers.h"

namespace strided::small {

// X is the adjoint of the pseudoinverse. A singular value counts if it exceeds both Atol, and Rtol times the largest.
struct Pinv {
  // The option that reads only the lower triangle.
  static constexpr int kHermitian = 1;

  enum { A, Atol, Rtol, X, Info, Values, Shorts, Scratch };
  static constexpr Operand kOperands[] = {input(kRectangle),     input(kRealScalar), input(kRealScalar),
                                          output(kRectangle),    output(kInfo),      scratch(kSpectrum),
                                          scratch(kShortSquare), scratch(kWork)};
  static constexpr Traits kTraits{.name = "pinv", .thread_bytes = 256};

  template <class Team>
  static STRIDED_PORTABLE void run(Team& team) {
    using T = typename Team::Value;
    using R = Real<T>;
    auto a = input<A>(team), shorts = workspace<Shorts>(team), x = workspace<X>(team);
    R* values = array<Values>(team);
    if (has_option(team, kHermitian)) mirror_lower(team, a);
    auto outcome = normalise(team, a);
    const R usual_rtol = *array<Atol>(team) > 0 ? 0 : kEpsilon<R> * static_cast<R>(a.columns);
    const R atol = *array<Atol>(team) / outcome.scale, rtol = is_given<Rtol>(team) ? *array<Rtol>(team) : usual_rtol;
    bool is_null = false, solved = false;
    if constexpr (!kInRegisters<decltype(a)>) {
      const R norm = frobenius_norm(team, a);
      factor_lq(team, a, shorts, x, Work<T>(array<Scratch>(team), a.rows).taus);
      is_null = norm == 0;
      solved = invert_lq(team, shorts, x, norm, atol, rtol) | is_null;
    }
    if (team.any(!solved)) {
      outcome.require(factor_svd(team, a, values, array<Scratch>(team), shorts, a, true) | solved);
      const R least = greater(atol, rtol * values[0]);
      assign(team, a, map_within(a, [&](int i, int, T z) { return values[i] > least ? divided(z, values[i]) : T{}; }));
      set_writable(x, !solved);
      assign(team, x, product(adjoint(shorts), a));
      set_writable(x, true);
    }
    const R factor = outcome.one_or_nan() / outcome.scale;
    assign(team, x, map(x, [&](Position, T z) { return (is_null ? T{} : z) * factor; }));
    give<X>(team, x);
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

}  // namespace strided::small
