// A triangular solve, and its backward pass. The operands are those of linalg/trsm/system.h.
#pragma once

#include "strided/linalg/small/algebra/triangular.h"
#include "strided/linalg/small/skeleton/tiers.h"

namespace strided::small {

constexpr int kUpperSystem = 1, kUnitDiagonal = 2;

// M X = B.
struct TriangularSolve {
  enum { M, B, X };
  static constexpr Operand kOperands[] = {input(kSquare), input(kSides), output(kSides).in_place_of(B)};
  static constexpr Traits kTraits{"triangular_solve", 0, true};

  template <class Team>
  static STRIDED_PORTABLE void run(Team& team) {
    using T = typename Team::Value;
    auto m = input<M>(team), x = input<B>(team);
    if (has_option(team, kUnitDiagonal)) {
      for_each(team, 0, m.rows, [&](int k) { m.at(k, k) = T{1}; });
      team.sync();
    }
    if (has_option(team, kUpperSystem)) {
      solve_triangular<Triangle::upper>(team, m, x);
    } else {
      solve_triangular<Triangle::lower>(team, m, x);
    }
  }
};

// The same, and DM is the system's triangle of -Y X^T, where the caller has conjugated Y.
struct TriangularSolveGrad {
  enum { M, B, X, Y, DM };
  static constexpr Operand kOperands[] = {input(kSquare), input(kSides), output(kSides).in_place_of(B), input(kSides),
                                          output(kSquare).in_place_of(M)};
  static constexpr Traits kTraits{"triangular_solve_grad", 0};

  template <class Team>
  static STRIDED_PORTABLE void run(Team& team) {
    using T = typename Team::Value;
    TriangularSolve::run(team);
    const auto x = input<B>(team), y = input<Y>(team), dm = workspace<DM>(team);
    const bool upper = has_option(team, kUpperSystem), unit = has_option(team, kUnitDiagonal);
    const auto keep = [=](Position p, T sum) {
      return (p.on_diagonal() ? unit : p.above_diagonal() != upper) ? T{} : -sum;
    };
    for_each_lower_tile(team, dm.down(), [&](int larger, int smaller) {
      const int i = upper ? smaller : larger, j = upper ? larger : smaller;
      dm.set(j, i, {});
      dm.set(i, j, map(product(y, transposed(x)), keep).get(i, j));
    });
  }
};

}  // namespace strided::small
