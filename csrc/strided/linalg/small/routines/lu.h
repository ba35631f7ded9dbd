// LU factors as a result, solves through them, and their gradients.
#pragma once

#include "strided/linalg/small/algebra/lu.h"
#include "strided/linalg/small/skeleton/tiers.h"

namespace strided::small {

// P L U = A, with k = min(m, n).
struct LuFactor {
  enum { A, LU, Pivots, Info };
  static constexpr Operand kOperands[] = {input(kRectangle), output(kRectangle).in_place_of(A), output(kPivots),
                                          output(kInfo)};
  static constexpr Traits kTraits{"lu_factor", 144};

  template <class Team>
  static STRIDED_PORTABLE void run(Team& team) {
    auto a = input<A>(team);
    give_scalar<Info>(team, factor_lu(team, a, array<Pivots>(team)));
    give<LU>(team, a);
  }
};

// For square matrices, dA = P L^-H S U^-H, where S is L^H G below the diagonal and G U^H elsewhere.
struct LuFactorGrad {
  enum { LU, Pivots, G, DA };
  static constexpr Operand kOperands[] = {input(kSquare), input(kPivots), input(kSquare), output(kSquare)};
  static constexpr Traits kTraits{"lu_factor_grad", 72};

  template <class Team>
  static STRIDED_PORTABLE void run(Team& team) {
    const auto lu = input<LU>(team), g = input<G>(team);
    auto da = workspace<DA>(team);
    assign(team, da, product(adjoint(unit_lower(lu)), g));
    assign(team, da, join_triangles(da, product(g, adjoint(upper(lu)))));
    solve_triangular<Triangle::upper>(team, lu, adjoint(da));
    solve_triangular<Triangle::unit_upper>(team, adjoint(lu), da);
    permute_rows<Exchanges::backward>(team, array<Pivots>(team), da);
    give<DA>(team, da);
  }
};

// A X = B.
struct LuSolve {
  enum { LU, Pivots, B, X };
  static constexpr Operand kOperands[] = {input(kSquare), input(kPivots), input(kSides), output(kSides).in_place_of(B)};
  static constexpr Traits kTraits{"lu_solve", 144, true};

  template <class Team>
  static STRIDED_PORTABLE void run(Team& team) {
    const auto lu = input<LU>(team);
    auto x = input<B>(team);
    solve_lu(team, lu, array<Pivots>(team), x, has_option(team, kAdjointSystem));
  }
};

// The gradient of the factors, where that of A is -Y Z^H. With W = P^T Y, it is -W (U Z)^H below the diagonal and
// -(L^H W) Z^H elsewhere.
struct LuSolveGrad {
  enum { LU, Pivots, Y, Z, DLU, Half };
  static constexpr Operand kOperands[] = {input(kSquare), input(kPivots),  input(kSides),
                                          input(kSides),  output(kSquare), scratch(kSides)};
  static constexpr Traits kTraits{"lu_solve_grad", 72};

  template <class Team>
  static STRIDED_PORTABLE void run(Team& team) {
    auto lu = input<LU>(team), dlu = workspace<DLU>(team);
    auto w = input<Y>(team), z = input<Z>(team), half = workspace<Half>(team);
    permute_rows<Exchanges::forward>(team, array<Pivots>(team), w);
    assign(team, half, product(upper(lu), z));
    assign(team, dlu, product(w, adjoint(half)));
    assign(team, half, product(adjoint(unit_lower(lu)), w));
    assign(team, dlu, -join_triangles(dlu, product(half, adjoint(z))));
    give<DLU>(team, dlu);
  }
};

}  // namespace strided::small
