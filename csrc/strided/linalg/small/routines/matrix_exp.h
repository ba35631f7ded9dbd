// The matrix exponential and its gradient, by a Taylor polynomial with scaling and squaring.
#pragma once

#include "strided/linalg/small/algebra/expressions.h"
#include "strided/linalg/small/skeleton/tiers.h"

namespace strided::small {

// Each matrix is halved until its own norm is at most 1. The terms that the polynomial then leaves out, and their
// derivatives, are below the rounding error: 1/11! in single precision, and 1/19! in double.
template <class R>
struct Taylor {
  static constexpr int kDegree = sizeof(R) == 4 ? 11 : 19;

  static STRIDED_PORTABLE int squarings(R norm) { return norm > 1 && norm - norm == 0 ? exponent_of(norm) + 1 : 0; }

  // 2^-squarings, which may be subnormal. As in torch, a norm that is not finite makes the whole result NaN.
  static STRIDED_PORTABLE R scale(R norm) { return power_of_two<R>(1 - squarings(norm)) / 2 + (norm - norm); }

  // Horner's rule goes through the terms two at a time: P = (I + A / (d + 1)) + A^2 P / ((d + 1) (d + 2)), for even d.
  struct Step {
    R linear, rest;

    STRIDED_PORTABLE explicit Step(int d)
        : linear(1 / static_cast<R>(d + 1)), rest(1 / static_cast<R>((d + 1) * (d + 2))) {}
  };
};

// The step's polynomial, from A and the product that it scales. Its derivative has no constant term.
template <class A, class B, class Step, class T = ValueOf<A>>
STRIDED_PORTABLE auto horner_step(const A& a, const B& higher, Step step, Real<T> constant) {
  return zip(a, higher, [=](Position p, T x, T y) {
    const T sum = x * step.linear + y * step.rest;
    return p.on_diagonal() ? sum + T{constant} : sum;
  });
}

template <class M>
STRIDED_PORTABLE void swap_if(bool wanted, M& a, M& b) {
  if (!wanted) return;
  const M kept = a;
  a = b;
  b = kept;
}

struct MatrixExp {
  enum { A, X, Square, P, Next };
  static constexpr Operand kOperands[] = {input(kSquare), output(kSquare).in_place_of(A), scratch(kSquare),
                                          scratch(kSquare), scratch(kSquare)};
  static constexpr Traits kTraits{"matrix_exp", 128};

  template <class Team>
  static STRIDED_PORTABLE void run(Team& team) {
    using Series = Taylor<Real<typename Team::Value>>;
    auto a = input<A>(team), square = workspace<Square>(team), p = workspace<P>(team), next = workspace<Next>(team);
    const auto norm = norm1(team, a);
    const int squarings = Series::squarings(norm);
    assign(team, a, scaled(a, Series::scale(norm)));
    assign(team, square, product(a, a));
    typename Series::Step last(Series::kDegree - 1);
    last.rest = 0;
    assign(team, p, horner_step(a, a, last, 1));
    STRIDED_ROLLED
    for (int d = Series::kDegree - 3; d >= 0; d -= 2) {
      assign(team, next, horner_step(a, product(square, p), typename Series::Step(d), 1));
      swap_if(true, p, next);
    }
    STRIDED_ROLLED
    for (int done = 0; team.any(done < squarings); ++done) {
      assign(team, next, product(p, p));
      swap_if(done < squarings, p, next);
    }
    give<X>(team, p);
  }
};

// The derivative of the exponential at A in the direction E, by differentiating each step above. The caller passes the
// adjoint of its matrix, and the result's gradient. The scaling depends on A alone, so the result is linear in E.
struct MatrixExpGrad {
  enum { A, E, DA, Square, DSquare, P, DP, Next };
  static constexpr Operand kOperands[] = {input(kSquare),   input(kSquare),   output(kSquare).in_place_of(A),
                                          scratch(kSquare), scratch(kSquare), scratch(kSquare),
                                          scratch(kSquare), scratch(kSquare)};
  static constexpr Traits kTraits{"matrix_exp_grad", 72};

  template <class Team>
  static STRIDED_PORTABLE void run(Team& team) {
    using R = Real<typename Team::Value>;
    using Series = Taylor<R>;
    auto a = input<A>(team), e = input<E>(team), square = workspace<Square>(team), dsquare = workspace<DSquare>(team);
    auto p = workspace<P>(team), dp = workspace<DP>(team), next = workspace<Next>(team);
    const auto norm = norm1(team, a);
    const int squarings = Series::squarings(norm);
    // E is halved at each squaring instead, so that a small one does not underflow.
    assign(team, a, scaled(a, Series::scale(norm)));
    assign(team, square, product(a, a));
    assign(team, dsquare, product(a, e) + product(e, a));
    typename Series::Step last(Series::kDegree - 1);
    last.rest = 0;
    assign(team, p, horner_step(a, a, last, 1));
    assign(team, dp, scaled(e, last.linear));
    STRIDED_ROLLED
    for (int d = Series::kDegree - 3; d >= 0; d -= 2) {
      const typename Series::Step step(d);
      assign(team, next, horner_step(e, product(dsquare, p) + product(square, dp), step, 0));
      swap_if(true, dp, next);
      assign(team, next, horner_step(a, product(square, p), step, 1));
      swap_if(true, p, next);
    }
    STRIDED_ROLLED
    for (int done = 0; team.any(done < squarings); ++done) {
      assign(team, next, scaled(product(dp, p) + product(p, dp), R{0.5}));
      swap_if(done < squarings, dp, next);
      if (!team.any(done + 1 < squarings)) break;
      assign(team, next, product(p, p));
      swap_if(true, p, next);
    }
    give<DA>(team, dp);
  }
};

}  // namespace strided::small
