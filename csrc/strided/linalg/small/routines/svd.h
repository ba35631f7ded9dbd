// The singular value decomposition of a wide matrix, and its gradient: A = Shorts^H diag(Values) Longs. The caller
// passes the adjoint of a tall matrix.
#pragma once

#include "strided/linalg/small/algebra/svd.h"
#include "strided/linalg/small/skeleton/tiers.h"

namespace strided::small {

// `Longs` has k rows, which is m or n. Both sides' vectors may be left out.
struct Svd {
  // The option that makes the largest element of each short vector positive, and not that of each long one.
  static constexpr int kShortsLead = 1;

  enum { A, Values, Shorts, Longs, Info, Scratch };
  static constexpr Operand kOperands[] = {input(kRectangle),    output(kSpectrum),
                                          output(kShortSquare), output({Extent::k, Extent::n}).in_place_of(A),
                                          output(kInfo),        scratch(kWork)};
  static constexpr Traits kTraits{.name = "svd", .thread_bytes = 256, .iterates = true};

  template <class Team>
  static STRIDED_PORTABLE void run(Team& team) {
    auto a = input<A>(team), shorts = workspace<Shorts>(team), longs = workspace<Longs>(team);
    auto* values = array<Values>(team);
    auto outcome = normalise(team, a);
    outcome.require(factor_svd(team, a, values, array<Scratch>(team), shorts, longs, is_given<Longs>(team)));
    for_each(team, 0, a.rows, [&](int i) { values[i] = outcome.restored(values[i]); });
    give_scalar<Info>(team, outcome.status);
    if (!is_given<Longs>(team)) return;
    const bool shorts_lead = has_option(team, kShortsLead);
    for_each(team, 0, longs.down(), [&](int band) {
      using Found = PhasesOf<decltype(a)>;
      const Found phases =
          shorts_lead ? Found(shorts, band, outcome.one_or_nan()) : Found(longs, band, outcome.one_or_nan());
      phases.apply(shorts, shorts_lead);
      phases.apply(longs, !shorts_lead);
    });
    give<Shorts>(team, shorts);
    give<Longs>(team, longs);
  }
};

// With U = Shorts^H and V = Longs^H, let X and Y be the skew parts of U^H dU and V^H dV, doubled. Then
//   dA = U (diag(dS) + (X S + S Y) / (s_j^2 - s_i^2) + diag(X) / 2S) V^H + U S^-1 dV^H (I - V V^H).
// `Info` says whether the loss depends on a phase.
struct SvdGrad {
  enum { Longs, Shorts, Values, DLongs, DShorts, DValues, Inner, DA, Info };
  static constexpr Operand kOperands[] = {
      input(kRectangle),   input(kShortSquare), input(kSpectrum),      input(kRectangle),
      input(kShortSquare), input(kSpectrum),    scratch(kShortSquare), output(kRectangle).in_place_of(Longs),
      output(kInfo)};
  static constexpr Traits kTraits{"svd_grad", 128};

  template <class Team>
  static STRIDED_PORTABLE void run(Team& team) {
    using T = typename Team::Value;
    auto longs = input<Longs>(team), shorts = input<Shorts>(team), dlongs = input<DLongs>(team);
    auto dshorts = input<DShorts>(team), x = workspace<Inner>(team);
    const auto *s = array<Values>(team), *ds = array<DValues>(team);
    bool has_phase = false;
    if (is_given<DLongs>(team) || is_given<DShorts>(team)) {
      auto& y = dshorts;
      assign(team, x, product(shorts, adjoint(dshorts)));
      assign(team, y, product(longs, adjoint(dlongs)));
      if constexpr (kIsComplex<T>) {
        const auto excess = [](Position, T u, T v) {
          return T{2 * std::fabs(u.im + v.im) - kPhaseTolerance * (1 + 2 * std::fabs(v.im))};
        };
        for_each_diagonal(team, zip(x, y, excess), [&](int, T z) { has_phase |= z.re > 0; });
        has_phase = holds_for_any_thread(team, has_phase);
      }
      const bool turns = kIsComplex<T> && is_given<DLongs>(team) && is_given<DShorts>(team);
      const bool leaves_span = longs.rows < longs.columns && is_given<DLongs>(team);
      // The divisions come one at a time, because the squares of the values may be out of range.
      const auto over_gap = [&](int i, int j, T z, Real<T> weight) {
        return divided(z, s[j] - s[i]) * divided(weight, s[j] + s[i]);
      };
      const auto from_x = [&](int i, int j, T z) {
        return i != j ? over_gap(i, j, z, s[j]) : turns ? T{ds[i]} + divided(z, 2 * s[i]) : T{ds[i]};
      };
      const auto from_y = [&](int i, int j, T z) { return i != j ? over_gap(i, j, z, s[i]) : T{}; };
      const auto outside = [&](int i, int, T z) { return leaves_span ? divided(z, s[i]) : T{}; };
      assign_in_pairs(
          team, x,
          map_within(x - adjoint(x), from_x) + map_within(y - adjoint(y), from_y) - map_within(adjoint(y), outside));
      assign(team, dlongs, product(x, longs) + map_within(dlongs, outside));
    } else {
      assign(team, dlongs, map_within(longs, [&](int i, int, T z) { return z * ds[i]; }));
    }
    assign(team, longs, product(adjoint(shorts), dlongs));
    give<DA>(team, longs);
    give_scalar<Info>(team, has_phase);
  }
};

}  // namespace strided::small
