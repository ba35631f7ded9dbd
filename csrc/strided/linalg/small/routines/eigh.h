// The eigendecomposition of a Hermitian matrix, and its gradient. `Vectors` is the adjoint of torch's.
#pragma once

#include "strided/linalg/small/algebra/eigh.h"
#include "strided/linalg/small/skeleton/tiers.h"

namespace strided::small {

// It reads the lower triangle. The vectors may be left out.
struct Eigh {
  enum { A, Values, Vectors, Info, Scratch };
  static constexpr Operand kOperands[] = {input(kSquare), output(kSpectrum), output(kSquare), output(kInfo),
                                          scratch(kWork)};
  static constexpr Traits kTraits{.name = "eigh", .thread_bytes = 400, .iterates = true, .most_thread_order = 10};

  template <class Team>
  static STRIDED_PORTABLE void run(Team& team) {
    auto a = input<A>(team), vectors = workspace<Vectors>(team);
    auto* values = array<Values>(team);
    mirror_lower(team, a);
    auto outcome = normalise(team, a);
    outcome.require(factor_eigh(team, a, values, array<Scratch>(team), vectors, is_given<Vectors>(team)));
    for_each(team, 0, a.rows, [&](int i) { values[i] = outcome.restored(values[i]); });
    give_scalar<Info>(team, outcome.status);
    if (!is_given<Vectors>(team)) return;
    for_each(team, 0, vectors.down(),
             [&](int band) { PhasesOf<decltype(a)>(vectors, band, outcome.one_or_nan()).apply(vectors, true); });
    give<Vectors>(team, vectors);
  }
};

// dA = V (diag(dvalues) + K) V^H, where K is the skew-Hermitian part of V^H dV over the gaps between the values. `Info`
// says whether the loss depends on a phase.
struct EighGrad {
  enum { Vectors, Values, DValues, DVectors, Inner, DA, Info };
  static constexpr Operand kOperands[] = {input(kSquare), input(kSpectrum), input(kSpectrum),
                                          input(kSquare), scratch(kSquare), output(kSquare).in_place_of(Inner),
                                          output(kInfo)};
  static constexpr Traits kTraits{"eigh_grad", 144};

  template <class Team>
  static STRIDED_PORTABLE void run(Team& team) {
    using T = typename Team::Value;
    auto vectors = input<Vectors>(team), dvectors = input<DVectors>(team), inner = workspace<Inner>(team);
    const auto *values = array<Values>(team), *dvalues = array<DValues>(team);
    bool has_phase = false;
    if (is_given<DVectors>(team)) {
      assign(team, inner, product(vectors, adjoint(dvectors)));
      for_each_diagonal(team, inner, [&](int, T x) { has_phase |= std::fabs(imag(x)) > kPhaseTolerance; });
      if constexpr (kIsComplex<T>) has_phase = holds_for_any_thread(team, has_phase);
      assign_in_pairs(team, inner, map_within(inner - adjoint(inner), [&](int i, int j, T x) {
                        return i == j ? T{dvalues[i]} : divided(x, 2 * (values[j] - values[i]));
                      }));
      assign(team, dvectors, product(inner, vectors));
    } else {
      assign(team, dvectors, map_within(vectors, [&](int i, int, T x) { return x * dvalues[i]; }));
    }
    assign_mirrored(team, inner, [&](int i, int j) { return product(adjoint(vectors), dvectors).get(i, j); });
    give<DA>(team, inner);
    give_scalar<Info>(team, has_phase);
  }
};

}  // namespace strided::small
