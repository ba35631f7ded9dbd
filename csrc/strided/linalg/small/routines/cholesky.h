// The Cholesky factorisation and its gradient.
#pragma once

#include "strided/linalg/small/algebra/cholesky.h"
#include "strided/linalg/small/skeleton/tiers.h"

namespace strided::small {

// Cholesky's options: a NaN is no failure, and above that bit, the first row of a diagonal block in a larger matrix.
constexpr int kPassesNan = 1, kFirstRowShift = 1;

// L L^H = A, from A's lower triangle.
struct Cholesky {
  enum { A, L, Info, EarlierInfo };
  static constexpr Operand kOperands[] = {input(kSquare), output(kSquare).in_place_of(A), output(kInfo), input(kInfo)};
  static constexpr Traits kTraits{"cholesky", 512};

  // The failure of an earlier diagonal block stays.
  template <class Team>
  static STRIDED_PORTABLE void run(Team& team) {
    auto a = input<A>(team);
    const int info = factor_cholesky(team, a, has_option(team, kPassesNan));
    give<L>(team, a);
    const int earlier = is_given<EarlierInfo>(team) ? *array<EarlierInfo>(team) : 0;
    give_scalar<Info>(team, earlier != 0 || info == 0 ? earlier : info + (team.launch.options >> kFirstRowShift));
  }
};

// dA = L^-H S L^-1, where S is half of the lower triangle of L^H G, mirrored.
struct CholeskyGrad {
  enum { L, G, DA };
  static constexpr Operand kOperands[] = {input(kSquare), input(kSquare), output(kSquare).in_place_of(G)};
  static constexpr Traits kTraits{"cholesky_grad", 512};

  template <class Team>
  static STRIDED_PORTABLE void run(Team& team) {
    using T = typename Team::Value;
    auto l = input<L>(team), da = input<G>(team);
    // A tile of the product goes to the place of its mirror image, which no other tile reads.
    for_each_lower_tile(team, l.down(), [&](int i, int j) {
      using Block = BlockOf<decltype(l)>;
      Block sum{};
      const Block diagonal = l.get(i, i), beside = da.get(i, j);
      STRIDED_UNROLL
      for (int k = 0; k < Block::kRows; ++k) {
        for_each_element<Block::kRows, Block::kRows>([&](int r, int c) {
          if (r <= k) add_product(sum.at[r][c], conj(diagonal.at[k][r]), beside.at[k][c]);
        });
      }
      for_each(Solo{}, i + 1, l.down(), [&](int k) { accumulate(sum, transpose<true>(l.get(k, i)), da.get(k, j)); });
      for_each_element<Block::kRows, Block::kRows>([&](int r, int c) { sum.at[r][c] = sum.at[r][c] * Real<T>{0.5}; });
      da.set(j, i, sum);
    });
    team.sync();
    assign_mirrored(team, da, [&](int i, int j) { return da.get(j, i); });
    solve_triangular<Triangle::upper>(team, adjoint(l), da);
    solve_triangular<Triangle::upper>(team, transposed(l), transposed(da));
    give<DA>(team, da);
  }
};

}  // namespace strided::small
