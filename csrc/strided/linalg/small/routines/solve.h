// Solves and inverses of general matrices, and their gradients.
#pragma once

#include "strided/linalg/small/algebra/lu.h"
#include "strided/linalg/small/skeleton/tiers.h"

namespace strided::small {

// A X = B.
struct Solve {
  enum { A, B, X, Info, Pivots };
  static constexpr Operand kOperands[] = {input(kSquare), input(kSides), output(kSides).in_place_of(B), output(kInfo),
                                          scratch(kPivots)};
  static constexpr Traits kTraits{"solve", 288, true};

  template <class Team>
  static STRIDED_PORTABLE void run(Team& team) {
    auto a = input<A>(team);
    auto x = input<B>(team);
    give_scalar<Info>(team, factor_lu(team, a, array<Pivots>(team)));
    solve_lu(team, a, array<Pivots>(team), x, has_option(team, kAdjointSystem));
  }
};

// dB = A^-H G, and dA = -dB X^H. Factoring again costs less than writing the factors and reading them back.
struct SolveGrad {
  enum { A, X, G, DB, DA, Pivots };
  static constexpr Operand kOperands[] = {
      input(kSquare),  input(kSides), input(kSides), output(kSides).in_place_of(G), output(kSquare).in_place_of(A),
      scratch(kPivots)};
  static constexpr Traits kTraits{"solve_grad", 288};

  template <class Team>
  static STRIDED_PORTABLE void run(Team& team) {
    auto a = input<A>(team);
    auto x = input<X>(team), db = input<G>(team);
    factor_lu(team, a, array<Pivots>(team));
    solve_lu_adjoint(team, a, array<Pivots>(team), db);
    assign(team, a, -product(db, adjoint(x)));
    give<DA>(team, a);
  }
};

// A X = I.
struct Inverse {
  enum { A, X, Info, Pivots };
  static constexpr Operand kOperands[] = {input(kSquare), output(kSquare), output(kInfo), scratch(kPivots)};
  static constexpr Traits kTraits{"inverse", 288};

  template <class Team>
  static STRIDED_PORTABLE void run(Team& team) {
    auto a = input<A>(team), x = workspace<X>(team);
    give_scalar<Info>(team, factor_lu(team, a, array<Pivots>(team)));
    assign_identity(team, x);
    solve_lu(team, a, array<Pivots>(team), x);
    give<X>(team, x);
  }
};

// dA = -X^H G X^H.
struct InverseGrad {
  enum { X, G, DA, Half };
  static constexpr Operand kOperands[] = {input(kSquare), input(kSquare), output(kSquare).in_place_of(G),
                                          scratch(kSquare)};
  static constexpr Traits kTraits{"inverse_grad", 144};

  template <class Team>
  static STRIDED_PORTABLE void run(Team& team) {
    auto x = input<X>(team), g = input<G>(team), half = workspace<Half>(team);
    assign(team, half, product(g, adjoint(x)));
    assign(team, g, -product(adjoint(x), half));
    give<DA>(team, g);
  }
};

}  // namespace strided::small
