// A team is the threads that share one matrix: a thread, some lanes of a warp, or a block. It has
//   rank, size               this thread's number, and how many there are, which is a power of two
//   sync(), sync_lanes()     a barrier, and one for those of the threads that are in this warp
//   reduce(value, op)        a barrier that gives every thread the combination of their values by a commutative op
//   reduce_lanes(v, op, n)   the same over each n adjacent threads, for n up to 32, and with no barrier
//   broadcast(v, lane, n)    the value of that one among them
//   any(flag)                whether it holds for a thread of this team or of one that moves in step with it
// The teams of a warp move in step: all must make the same calls, so a loop that depends on the data ends by any().
#pragma once

#include "strided/linalg/small/algebra/scalar.h"

namespace strided::small {

// A team of one.
struct Solo {
  static constexpr int rank = 0, size = 1;

  STRIDED_PORTABLE void sync() const {}
  STRIDED_PORTABLE void sync_lanes() const {}
  STRIDED_PORTABLE bool any(bool flag) const { return flag; }

  template <class V, class Op>
  STRIDED_PORTABLE V reduce(V value, Op /*op*/) const {
    return value;
  }

  template <class V, class Op>
  STRIDED_PORTABLE V reduce_lanes(V value, Op /*op*/, int /*lanes*/) const {
    return value;
  }

  template <class V>
  STRIDED_PORTABLE V broadcast(V value, int /*lane*/, int /*lanes*/) const {
    return value;
  }
};

struct Sum {
  template <class V>
  STRIDED_PORTABLE V operator()(V a, V b) const {
    return a + b;
  }
};

struct Largest {
  template <class V>
  STRIDED_PORTABLE V operator()(V a, V b) const {
    return max_or_nan(a, b);
  }
};

// The bits of a magnitude and where it was found. Best prefers the larger, and then the earlier.
template <class Bits>
struct Candidate {
  Bits magnitude = 0;
  int index = INT32_MAX;
};

struct Best {
  template <class Bits>
  static STRIDED_PORTABLE bool beats(Candidate<Bits> a, Candidate<Bits> b) {
    return (a.magnitude > b.magnitude) | ((a.magnitude == b.magnitude) & (a.index < b.index));
  }

  template <class Bits>
  STRIDED_PORTABLE Candidate<Bits> operator()(Candidate<Bits> a, Candidate<Bits> b) const {
    const bool second = beats(b, a);
    return {second ? b.magnitude : a.magnitude, second ? b.index : a.index};
  }
};

// The least power of two that reaches n, as its exponent.
STRIDED_PORTABLE int log2_up(int n) {
#ifdef __CUDACC__
  return 32 - __clz(greater(n, 1) - 1);
#else
  return n > 1 ? 32 - __builtin_clz(n - 1) : 0;
#endif
}

// Calls visit(i) for this thread's share of [begin, end).
template <class Team, class Visit>
STRIDED_PORTABLE void for_each(const Team& team, int begin, int end, Visit visit) {
  STRIDED_ROLLED
  for (int i = begin + team.rank; i < end; i += team.size) visit(i);
}

// Calls visit(i, j) for this thread's share of the first `count` cells of a grid that is `width` wide.
template <class Team, class Visit>
STRIDED_PORTABLE void for_each_cell(const Team& team, int count, int width, Visit visit) {
  const float inverse = reciprocal(static_cast<float>(width));
  for_each(team, 0, count, [&](int cell) {
    const int i = static_cast<int>((static_cast<float>(cell) + 0.5F) * inverse);
    visit(i, cell - i * width);
  });
}

template <class Team, class Visit>
STRIDED_PORTABLE void for_each_tile(const Team& team, int down, int across, Visit visit) {
  if constexpr (std::is_base_of_v<Solo, Team>) {
    for_each(team, 0, down, [&](int i) { for_each(team, 0, across, [&](int j) { visit(i, j); }); });
  } else {
    for_each_cell(team, down * across, across, visit);
  }
}

// The same for the tiles on and below the diagonal. Rows i and order - 1 - i together fill a row of a grid.
template <class Team, class Visit>
STRIDED_PORTABLE void for_each_lower_tile(const Team& team, int order, Visit visit) {
  if constexpr (std::is_base_of_v<Solo, Team>) {
    for_each(team, 0, order, [&](int i) { for_each(team, 0, i + 1, [&](int j) { visit(i, j); }); });
  } else {
    for_each_cell(team, order * (order + 1) / 2, order + 1,
                  [&](int i, int j) { visit(j <= i ? i : order - 1 - i, j <= i ? j : j - i - 1); });
  }
}

}  // namespace strided::small
