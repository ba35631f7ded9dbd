// Determinants, their logarithms, and the gradients of both.
#pragma once

#include "strided/linalg/small/algebra/lu.h"
#include "strided/linalg/small/skeleton/tiers.h"

namespace strided::small {

// mantissa * 2^exponent, which holds a product of any number of pivots without overflow.
template <class T>
struct Scaled {
  T mantissa;
  int exponent;

  static STRIDED_PORTABLE Scaled of(T value, int exponent = 0) {
    const int own = exponent_of(largest_part(value));
    return {value * power_of_two<Real<T>>(-own), exponent + own};
  }

  STRIDED_PORTABLE Scaled operator*(Scaled other) const {
    return of(mantissa * other.mantissa, exponent + other.exponent);
  }

  STRIDED_PORTABLE T value() const {
    return by_parts(mantissa, [&](Real<T> part) { return std::ldexp(part, exponent); });
  }
};

// The determinant of P L U.
template <class Team, class LU, class T = ValueOf<LU>>
STRIDED_PORTABLE Scaled<T> determinant(Team& team, const LU& lu, const int* pivots) {
  Scaled<T> own{T{1}, 0};
  for_each_diagonal(team, lu, [&](int k, T pivot) { own = own * Scaled<T>::of(pivots[k] == k + 1 ? pivot : -pivot); });
  return team.reduce(own, [](Scaled<T> a, Scaled<T> b) {
    // A fused complex product depends on the order of its factors, and every thread must get the same bits.
    const T x = a.mantissa, y = b.mantissa;
    const bool reversed = kIsComplex<T> && (real(x) < real(y) || (real(x) == real(y) && imag(x) < imag(y)));
    return (reversed ? b : a) * (reversed ? a : b);
  });
}

// Gives either Value, or Sign and LogAbs.
struct Det {
  enum { A, Value, Sign, LogAbs, Pivots };
  static constexpr Operand kOperands[] = {input(kSquare), output(kScalar), output(kScalar).in_place_of(Value),
                                          output(kRealScalar), scratch(kPivots)};
  static constexpr Traits kTraits{"det", 288};

  template <class Team>
  static STRIDED_PORTABLE void run(Team& team) {
    using T = typename Team::Value;
    using R = Real<T>;
    auto a = input<A>(team);
    factor_lu(team, a, array<Pivots>(team));
    const Scaled<T> det = determinant(team, a, array<Pivots>(team));
    if (is_given<Value>(team)) return give_scalar<Value>(team, det.value());
    constexpr R kLogOfTwo = 0.693147180559945309417;
    const R size = kIsComplex<T> ? std::sqrt(abs_squared(det.mantissa)) : abs1(det.mantissa);
    const R part = real(det.mantissa);
    const T sign = kIsComplex<T> ? by_parts(det.mantissa, [&](R x) { return x / size; })
                                 : T{static_cast<R>((part > 0) - (part < 0))};
    give_scalar<Sign>(team, size == 0 ? T{} : sign);
    give_scalar<LogAbs>(team, std::log(size) + static_cast<R>(det.exponent) * kLogOfTwo);
  }
};

// An option of DetGrad: the result is also multiplied by the determinant.
constexpr int kAdjugate = 1;

// X = weight * A^-1, or weight * adj(A). The caller passes conj(A), and reads the gradient from X's transpose.
struct DetGrad {
  enum { A, Weight, X, Pivots };
  static constexpr Operand kOperands[] = {input(kSquare), input(kScalar), output(kSquare), scratch(kPivots)};
  static constexpr Traits kTraits{"det_grad", 288};

  template <class Team>
  static STRIDED_PORTABLE void run(Team& team) {
    using T = typename Team::Value;
    auto a = input<A>(team), x = workspace<X>(team);
    int* pivots = array<Pivots>(team);
    const bool adjugate = has_option(team, kAdjugate);
    const bool singular = factor_lu(team, a, pivots) != 0 && adjugate;
    const auto regular =
        map(a, [=](Position p, T value) { return p.on_diagonal() && singular && is_zero(value) ? T{1} : value; });
    // Half of the determinant's exponent goes in before the solve and half after, which keeps both within range.
    Scaled<T> before{*array<Weight>(team), 0}, after{T{1}, 0};
    if (adjugate) {
      const Scaled<T> det = determinant(team, regular, pivots);
      before = {before.mantissa * det.mantissa, det.exponent / 2};
      after.exponent = det.exponent - before.exponent;
    }
    assign_identity(team, x, before.value());
    permute_rows<Exchanges::forward>(team, pivots, x);
    solve_triangular<Triangle::unit_lower>(team, a, x);
    // The adjugate of a singular matrix is the limit as its zero pivots shrink. Dividing a row by such a pivot and
    // multiplying the whole by it leaves only that row, from which the substitution starts again.
    int row = a.rows;
    for (;;) {
      solve_triangular<Triangle::upper>(team, regular, x);
      if (!team.any(singular)) break;
      row = last_zero_pivot(team, a, row);
      if (!team.any(row >= 0)) break;
      set_writable(x, row >= 0);
      assign(team, x, map(x, [=](Position p, T value) { return p.row == row ? value : T{}; }));
    }
    set_writable(x, true);
    if (adjugate) assign(team, x, scaled(x, real(after.value())));
    give<X>(team, x);
  }

 private:
  // Among the rows before `end`, or -1.
  template <class Team, class U>
  static STRIDED_PORTABLE int last_zero_pivot(Team& team, const U& u, int end) {
    int last = -1;
    for_each_diagonal(team, u, [&](int k, ValueOf<U> pivot) { last = k < end && is_zero(pivot) ? k : last; });
    return team.reduce(last, [](int a, int b) { return greater(a, b); });
  }
};

}  // namespace strided::small
