// What a routine is given: a team (algebra/team.h), and its item's operands by their numbers.
//   input<A>(team)        the matrix, which the routine may overwrite. Take every input before giving any output
//   workspace<X>(team)    an output's or a scratch matrix, with no values yet
//   give<X>(team, m)      makes m the output, and costs nothing if it is already in the output's place
//   array<V>(team)        a pointer to a vector or a scalar
//   give_scalar<S>(team, value), is_given<X>(team), has_option(team, flag)
#pragma once

#include "strided/linalg/small/algebra/expressions.h"
#include "strided/linalg/small/skeleton/launch.h"

namespace strided::small {

// With kOrder 0 the matrices stay in shared memory. Otherwise Group is Solo, and they are in its registers.
template <class R, class T, int kOrder, class Group>
struct Tier : Group {
  using Value = T;
  static constexpr int kThreadOrder = kOrder;
  template <int kOperand>
  static constexpr Shape kShape = R::kOperands[kOperand].shape;

  const Launch& launch;
  char* shared;
  int item;

  STRIDED_PORTABLE Tier(const Group& group, const Launch& whole, char* memory, int own)
      : Group(group), launch(whole), shared(memory), item(own) {}

  STRIDED_PORTABLE int extent(Extent e) const { return launch.extents[static_cast<int>(e)]; }
};

template <int kOperand, class Team>
STRIDED_PORTABLE auto* array(const Team& team) {
  using T = typename Team::Value;
  constexpr Element kElement = Team::template kShape<kOperand>.element;
  using Floating = std::conditional_t<kElement == Element::value, T,
                                      std::conditional_t<kElement == Element::complex, Complex<Real<T>>, Real<T>>>;
  const Place& place = team.launch.places[kOperand];
  return reinterpret_cast<std::conditional_t<kElement == Element::int32, int, Floating>*>(team.shared + place.start +
                                                                                          team.item * place.item_bytes);
}

template <int kOperand, class Team>
STRIDED_PORTABLE auto workspace(const Team& team) {
  using T = typename Team::Value;
  constexpr Extent kRows = Team::template kShape<kOperand>.rows, kColumns = Team::template kShape<kOperand>.columns;
  constexpr int N = Team::kThreadOrder;
  const Place& place = team.launch.places[kOperand];
  const int rows = team.extent(kRows), columns = team.extent(kColumns);
  if constexpr (N == 0) {
    return SharedMatrix<T>{rows, columns, array<kOperand>(team), place.row_step};
  } else if constexpr (kColumns == Extent::sides) {
    return ColumnMatrix<T, N>{rows, columns, array<kOperand>(team), place.row_step, place.column_step};
  } else {
    return RegisterMatrix<T, N>{rows, columns, {}};
  }
}

template <class M>
constexpr bool kInRegisters = false;
template <class T, int N>
constexpr bool kInRegisters<RegisterMatrix<T, N>> = true;

// Calls visit(element in registers, element in shared memory).
template <int kOperand, class Team, class M, class Visit>
STRIDED_PORTABLE void pair_elements(const Team& team, M& m, Visit visit) {
  constexpr int N = Team::kThreadOrder;
  auto* staged = array<kOperand>(team);
  if (team.launch.places[kOperand].column_step == 1) {
    for_each_element<N, N>([&](int r, int c) { visit(m.tile.at[r][c], staged[r * N + c]); });
  } else {
    for_each_element<N, N>([&](int r, int c) { visit(m.tile.at[r][c], staged[c * N + r]); });
  }
}

template <int kOperand, class Team>
STRIDED_PORTABLE auto input(const Team& team) {
  auto m = workspace<kOperand>(team);
  if constexpr (kInRegisters<decltype(m)>)
    pair_elements<kOperand>(team, m, [](auto& own, auto& staged) { own = staged; });
  return m;
}

template <int kOperand, class Team>
STRIDED_PORTABLE bool is_given(const Team& team) {
  return (team.launch.given >> kOperand & 1) != 0;
}

template <class Team>
STRIDED_PORTABLE bool has_option(const Team& team, int flag) {
  return (team.launch.options & flag) != 0;
}

template <int kOperand, class Team, class M>
STRIDED_PORTABLE void give(const Team& team, const M& m) {
  if (!is_given<kOperand>(team)) return;
  if constexpr (kInRegisters<M>) {
    pair_elements<kOperand>(team, m, [](auto& own, auto& staged) { staged = own; });
  } else if (const auto out = workspace<kOperand>(team); out.data != m.data) {
    for_each_tile(team, out.down(), out.across(), [&](int i, int j) { out.set(i, j, m.get(i, j)); });
  }
}

template <int kOperand, class Team, class V>
STRIDED_PORTABLE void give_scalar(const Team& team, V value) {
  if (team.rank == 0) *array<kOperand>(team) = value;
}

}  // namespace strided::small
