// Solves and inverses through a Cholesky factor, and their gradients.
#pragma once

#include "strided/linalg/small/algebra/cholesky.h"
#include "strided/linalg/small/skeleton/tiers.h"

namespace strided::small {

// An option of CholeskySolveGrad: it reads only the factor's triangle, and is zero outside it.
constexpr int kTriangularGradient = 1;

// L L^H X = B.
struct CholeskySolve {
  enum { L, B, X };
  static constexpr Operand kOperands[] = {input(kSquare), input(kSides), output(kSides).in_place_of(B)};
  static constexpr Traits kTraits{"cholesky_solve", 512, true};

  template <class Team>
  static STRIDED_PORTABLE void run(Team& team) {
    auto x = input<B>(team);
    solve_cholesky(team, input<L>(team), x);
  }
};

// dB = (L L^H)^-1 G, and dL = -(dB X^H + X dB^H) L.
struct CholeskySolveGrad {
  enum { L, X, G, DB, DL, S };
  static constexpr Operand kOperands[] = {
      input(kSquare), input(kSides), input(kSides), output(kSides).in_place_of(G), output(kSquare), scratch(kSquare)};
  static constexpr Traits kTraits{"cholesky_solve_grad", 256};

  template <class Team>
  static STRIDED_PORTABLE void run(Team& team) {
    auto l = input<L>(team), s = workspace<S>(team), dl = workspace<DL>(team);
    auto x = input<X>(team), db = input<G>(team);
    const bool triangular = has_option(team, kTriangularGradient);
    solve_cholesky(team, l, db);
    assign(team, dl, product(db, adjoint(x)));
    assign(team, s, -(dl + adjoint(dl)));
    if (triangular) assign(team, l, lower(l));
    assign(team, dl, lower(product(s, l), triangular));
    give<DL>(team, dl);
  }
};

// X = (L L^H)^-1, exactly Hermitian. Info is the first zero on the diagonal, from 1, or 0.
struct CholeskyInverse {
  enum { L, X, Info };
  static constexpr Operand kOperands[] = {input(kSquare), output(kSquare), output(kInfo)};
  static constexpr Traits kTraits{"cholesky_inverse", 144};

  template <class Team>
  static STRIDED_PORTABLE void run(Team& team) {
    using T = typename Team::Value;
    const auto l = input<L>(team);
    auto x = workspace<X>(team);
    assign_identity(team, x);
    solve_cholesky(team, l, x);
    const auto real_diagonal = map(x, [](Position p, T value) { return p.on_diagonal() ? T{real(value)} : value; });
    assign_mirrored(team, x, [&](int i, int j) { return real_diagonal.get(i, j); });
    give<X>(team, x);
    if (is_given<Info>(team)) give_scalar<Info>(team, first_zero_on_diagonal(team, l));
  }
};

// dL = -X (G + G^H) X L.
struct CholeskyInverseGrad {
  enum { L, X, G, DL, S };
  static constexpr Operand kOperands[] = {input(kSquare), input(kSquare), input(kSquare),
                                          output(kSquare).in_place_of(G), scratch(kSquare)};
  static constexpr Traits kTraits{"cholesky_inverse_grad", 72};

  template <class Team>
  static STRIDED_PORTABLE void run(Team& team) {
    auto l = input<L>(team), x = input<X>(team), g = input<G>(team), s = workspace<S>(team);
    assign(team, s, g + adjoint(g));
    assign(team, g, product(x, l));
    assign(team, l, product(s, g));
    assign(team, g, -product(x, l));
    give<DL>(team, g);
  }
};

}  // namespace strided::small
