// The eigendecomposition of a general matrix, and its gradient.
#pragma once

#include "strided/linalg/small/algebra/lu.h"
#include "strided/linalg/small/algebra/schur.h"
#include "strided/linalg/small/skeleton/tiers.h"

namespace strided::small {

// One complex vector: a row of a complex matrix, conjugated, or of two real ones.
template <class T>
struct ComplexRow {
  const SharedMatrix<T>&first, &second;
  int row;

  STRIDED_PORTABLE Complex<Real<T>> get(int i) const {
    if constexpr (kIsComplex<T>) {
      return conj(first.at(row, i));
    } else {
      return {first.at(row, i), second.at(row, i)};
    }
  }

  STRIDED_PORTABLE void set(int i, Complex<Real<T>> z) const {
    if constexpr (kIsComplex<T>) {
      first.at(row, i) = conj(z);
    } else {
      first.at(row, i) = z.re, second.at(row, i) = z.im;
    }
  }

  // Gives it this length, and makes its first largest element real and positive.
  STRIDED_PORTABLE void normalise(Real<T> length) const {
    using R = Real<T>;
    const auto each = [&](auto visit) { for_each(Solo{}, 0, first.columns, visit); };
    R largest = 0, squares = 0, leading = 0;
    each([&](int i) { largest = greater(largest, largest_part(get(i))); });
    const R scale = normaliser(largest);
    int leader = 0;
    each([&](int i) {
      const R square = abs_squared(get(i) * scale);
      squares += square;
      if (square > leading) leading = square, leader = i;
    });
    const Complex<R> factor = conj(get(leader) * scale) * (length / std::sqrt(leading * squares));
    each([&](int i) {
      const Complex<R> z = get(i) * scale * factor;
      set(i, i == leader ? Complex<R>{z.re} : z);
    });
  }

  // The largest element of a v - value v.
  STRIDED_PORTABLE Real<T> residual(const SharedMatrix<T>& a, Complex<Real<T>> value) const {
    Real<T> largest = 0;
    for_each(Solo{}, 0, a.rows, [&](int i) {
      auto sum = -(value * get(i));
      for_each(Solo{}, 0, a.columns, [&](int j) { sum = sum + get(j) * a.at(i, j); });
      largest = greater(largest, largest_part(sum));
    });
    return largest;
  }
};

// The vectors are the ComplexRows of `First` and `Second`, and may be left out. A complex matrix has no `Second`.
//
// Balancing makes the values of a badly scaled matrix accurate, but can ruin the vectors of a graded one. So the
// vectors are checked against the matrix, which is factored again without scaling if they fail.
struct Eig {
  enum { A, Schur, Basis, FirstX, SecondX, Scratch, Values, First, Second, Info };
  static constexpr Operand kOperands[] = {input(kSquare),
                                          scratch(kSquare),
                                          scratch(kSquare),
                                          scratch(kSquare),
                                          scratch(kSquare),
                                          scratch(kWork),
                                          output({Extent::n, Extent::one, Element::complex}),
                                          output(kSquare).in_place_of(Schur),
                                          output(kSquare).in_place_of(FirstX),
                                          output(kInfo)};
  static constexpr Traits kTraits{"eig", 0};

  template <class Team>
  static STRIDED_PORTABLE void run(Team& team) {
    using T = typename Team::Value;
    using R = Real<T>;
    auto a = input<A>(team), schur = workspace<Schur>(team), basis = workspace<Basis>(team);
    auto first = workspace<FirstX>(team), second = workspace<SecondX>(team);
    auto* values = array<Values>(team);
    const Work<T> work(array<Scratch>(team), a.rows);
    const bool wanted = is_given<First>(team);
    auto outcome = normalise(team, a);
    // Unbalanced, the small values lose their accuracy, so only vectors that are useless are worth that.
    constexpr R kMostResidual = R{1} / 128;
    STRIDED_ROLLED
    for (bool again = false, failed = false;; again = true) {
      assign(team, schur, a);
      assign_identity(team, basis);
      if (team.rank == 0) balance(schur, basis, work.sources, !failed);
      team.sync();
      const R scale = normalise(team, schur).scale;
      outcome.require(factor_schur(team, schur, work, basis, wanted));
      if (wanted) assign_identity(team, first, T{}), assign_identity(team, second, T{});
      for_each(team, 0, a.rows, [&](int j) {
        const SchurValue<T> found(schur, j);
        values[j] = found.value * scale;
        if (wanted) found.substitute(ComplexRow<T>{first, second, j});
      });
      if (!wanted) break;
      team.sync();
      assign(team, schur, product(first, basis));
      if constexpr (!kIsComplex<T>) assign(team, first, product(second, basis));
      for_each(team, 0, a.rows, [&](int j) {
        const ComplexRow<T> vector{schur, first, j};
        vector.normalise(outcome.one_or_nan());
        failed |= vector.residual(a, values[j]) > kMostResidual;
      });
      failed = holds_for_any_thread(team, failed);
      if (again || !team.any(failed)) break;
    }
    for_each(team, 0, a.rows,
             [&](int j) { values[j] = by_parts(values[j], [&](R x) { return outcome.restored(x); }); });
    give_scalar<Info>(team, outcome.status);
  }
};

// For complex types, with `Vectors` the adjoint of V. dA = V^-H (diag(dvalues) + K) V^H, where K is V^H dV over the
// conjugate gaps between the values, after dV has lost what would change the vectors' lengths. `Info` says whether the
// loss depends on a phase.
struct EigGrad {
  enum { Vectors, Values, DValues, DVectors, Inner, Pivots, DA, Info };
  static constexpr Operand kOperands[] = {input(kSquare),
                                          input({Extent::n}),
                                          input({Extent::n}),
                                          input(kSquare),
                                          scratch(kSquare),
                                          scratch(kPivots),
                                          output(kSquare).in_place_of(DVectors),
                                          output(kInfo)};
  static constexpr Traits kTraits{"eig_grad", 0};

  template <class Team>
  static STRIDED_PORTABLE void run([[maybe_unused]] Team& team) {
    using T = typename Team::Value;
    if constexpr (kIsComplex<T>) {
      auto vectors = input<Vectors>(team), da = input<DVectors>(team), inner = workspace<Inner>(team);
      const T *values = array<Values>(team), *dvalues = array<DValues>(team);
      bool has_phase = false;
      if (is_given<DVectors>(team)) {
        for_each(team, 0, da.rows, [&](int i) {
          T along{};
          for_each(Solo{}, 0, da.columns, [&](int j) { add_product(along, vectors.at(i, j), conj(da.at(i, j))); });
          for_each(Solo{}, 0, da.columns, [&](int j) { da.at(i, j) = da.at(i, j) - vectors.at(i, j) * along.re; });
          has_phase |= std::fabs(along.im) > kPhaseTolerance;
        });
        has_phase = holds_for_any_thread(team, has_phase);
        assign(team, inner, map_within(product(vectors, adjoint(da)), [&](int i, int j, T z) {
                 return i == j ? dvalues[i] : Denominator<T>(conj(values[j] - values[i])).quotient(z);
               }));
        assign(team, da, product(inner, vectors));
      } else {
        assign(team, da, map_within(vectors, [&](int i, int, T z) { return z * dvalues[i]; }));
      }
      factor_lu(team, vectors, array<Pivots>(team));
      solve_lu(team, vectors, array<Pivots>(team), da);
      give_scalar<Info>(team, has_phase);
    }
  }
};

}  // namespace strided::small
