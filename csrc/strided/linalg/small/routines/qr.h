// The QR factorisation and its gradient.
#pragma once

#include "strided/linalg/small/algebra/householder.h"
#include "strided/linalg/small/algebra/triangular.h"
#include "strided/linalg/small/skeleton/tiers.h"

namespace strided::small {

// Q R = A, where Q has k columns: min(m, n), or m for the complete factorisation. Q may be left out.
struct Qr {
  enum { A, Q, R, Taus, Vector };
  static constexpr Operand kOperands[] = {input(kRectangle), output({Extent::m, Extent::k}),
                                          output({Extent::k, Extent::n}).in_place_of(A), scratch({Extent::k}),
                                          scratch({Extent::m})};
  static constexpr Traits kTraits{"qr", 144};

  template <class Team>
  static STRIDED_PORTABLE void run(Team& team) {
    auto a = input<A>(team);
    factor_qr(team, a, array<Taus>(team), array<Vector>(team));
    if (is_given<Q>(team)) {
      auto q = workspace<Q>(team);
      form_q(team, a, array<Taus>(team), array<Vector>(team), q);
      give<Q>(team, q);
    }
    assign(team, a, upper(a));
    give<R>(team, a);
  }
};

// For m >= n, dA = (dQ + Q S) R^-H, where S is the Hermitian matrix that has the upper triangle of dR R^H - Q^H dQ.
struct QrGrad {
  enum { Q, R, DQ, DR, DA, S };
  static constexpr Operand kOperands[] = {
      input(kRectangle), input(kSquare), input(kRectangle), input(kSquare), output(kRectangle).in_place_of(DQ),
      scratch(kSquare)};
  static constexpr Traits kTraits{"qr_grad", 128};

  template <class Team>
  static STRIDED_PORTABLE void run(Team& team) {
    using T = typename Team::Value;
    auto q = input<Q>(team), r = input<R>(team), da = input<DQ>(team), dr = input<DR>(team), s = workspace<S>(team);
    assign_mirrored(team, s, [&](int i, int j) {
      return zip(product(r, adjoint(dr)), product(adjoint(da), q),
                 [](Position p, T x, T y) { return p.on_diagonal() ? T{real(x - y)} : x - y; })
          .get(i, j);
    });
    assign(team, da, da + product(q, s));
    solve_triangular<Triangle::upper>(team, r, adjoint(da));
    give<DA>(team, da);
  }
};

}  // namespace strided::small
