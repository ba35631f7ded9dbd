// Matrices that are computed a tile at a time, when `assign` asks for them:
//   assign(team, c, lower(product(a, adjoint(b))) - d);
// An expression refers to its operands, so one that has a temporary for an operand must be used where it is written.
#pragma once

#include "strided/linalg/small/algebra/matrix.h"
#include "strided/linalg/small/algebra/team.h"

namespace strided::small {

// It can be written if M can.
template <class M, bool kConj>
struct Transposed {
  using Block = Tile<ValueOf<M>, BlockOf<M>::kColumns, BlockOf<M>::kRows>;

  M& m;
  int rows, columns;

  STRIDED_PORTABLE int down() const { return m.across(); }
  STRIDED_PORTABLE int across() const { return m.down(); }
  STRIDED_PORTABLE Block get(int i, int j) const { return transpose<kConj>(m.get(j, i)); }
  STRIDED_PORTABLE void set(int i, int j, const Block& value) const { m.set(j, i, transpose<kConj>(value)); }

  STRIDED_PORTABLE auto get_column(int i, int column) const { return conj_if<kConj>(m.get_row(column, i)); }

  template <class Slice>
  STRIDED_PORTABLE void set_column(int i, int column, const Slice& value) const {
    m.set_row(column, i, conj_if<kConj>(value));
  }
};

// A shared matrix as tiles of one column each, which more threads can share.
template <class M>
struct Sliced {
  const M& m;

  STRIDED_PORTABLE int across() const { return m.columns; }
  STRIDED_PORTABLE auto get(int i, int j) const { return m.get_column(i, j); }

  template <class Slice>
  STRIDED_PORTABLE void set(int i, int j, const Slice& value) const {
    m.set_column(i, j, value);
  }
};

template <class M>
STRIDED_PORTABLE Transposed<std::remove_reference_t<M>, false> transposed(M&& m) {
  return {m, m.columns, m.rows};
}

template <class M>
STRIDED_PORTABLE Transposed<std::remove_reference_t<M>, true> adjoint(M&& m) {
  return {m, m.columns, m.rows};
}

template <class A, class B>
struct Product {
  using Block = Tile<ValueOf<A>, BlockOf<A>::kRows, BlockOf<B>::kColumns>;

  const A& a;
  const B& b;
  int rows, columns;

  STRIDED_PORTABLE int down() const { return a.down(); }
  STRIDED_PORTABLE int across() const { return b.across(); }

  STRIDED_PORTABLE Block get(int i, int j) const {
    Block sum{};
    STRIDED_ROLLED
    for (int k = 0; k < a.across(); ++k) accumulate(sum, a.get(i, k), b.get(k, j));
    return sum;
  }
};

template <class A, class B>
STRIDED_PORTABLE Product<A, B> product(const A& a, const B& b) {
  return {a, b, a.rows, b.columns};
}

// Element (r, c) of tile (i, j). The comparisons are for square tiles, and fold to comparisons of i and j.
struct Position {
  int i, j, r, c, row;

  STRIDED_PORTABLE bool on_diagonal() const { return r == c && i == j; }
  STRIDED_PORTABLE bool below_diagonal() const { return r > c ? i >= j : i > j; }
  STRIDED_PORTABLE bool above_diagonal() const { return r < c ? i <= j : i < j; }
};

// f(position, a's element, b's element).
template <class A, class B, class F>
struct Zipped {
  using Block = BlockOf<A>;

  const A& a;
  const B& b;
  F f;
  int rows, columns;

  STRIDED_PORTABLE int down() const { return a.down(); }
  STRIDED_PORTABLE int across() const { return a.across(); }

  STRIDED_PORTABLE Block get(int i, int j) const {
    Block value = a.get(i, j);
    const auto other = b.get(i, j);
    for_each_element<Block::kRows, Block::kColumns>([&](int r, int c) {
      value.at[r][c] = f(Position{i, j, r, c, i * Block::kRows + r}, value.at[r][c], other.at[r][c]);
    });
    return value;
  }
};

template <class A, class B, class F>
STRIDED_PORTABLE Zipped<A, B, F> zip(const A& a, const B& b, F f) {
  return {a, b, f, a.rows, a.columns};
}

// f(position, element).
template <class A, class F>
struct Mapped {
  using Block = BlockOf<A>;

  const A& a;
  F f;
  int rows, columns;

  STRIDED_PORTABLE int down() const { return a.down(); }
  STRIDED_PORTABLE int across() const { return a.across(); }

  STRIDED_PORTABLE Block get(int i, int j) const {
    Block value = a.get(i, j);
    for_each_element<Block::kRows, Block::kColumns>([&](int r, int c) {
      value.at[r][c] = f(Position{i, j, r, c, i * Block::kRows + r}, value.at[r][c]);
    });
    return value;
  }
};

template <class A, class F>
STRIDED_PORTABLE Mapped<A, F> map(const A& a, F f) {
  return {a, f, a.rows, a.columns};
}

template <class A, class B, class T = ValueOf<A>, class = BlockOf<B>>
STRIDED_PORTABLE auto operator+(const A& a, const B& b) {
  return zip(a, b, [](Position, T x, T y) { return x + y; });
}

template <class A, class B, class T = ValueOf<A>, class = BlockOf<B>>
STRIDED_PORTABLE auto operator-(const A& a, const B& b) {
  return zip(a, b, [](Position, T x, T y) { return x - y; });
}

template <class A, class T = ValueOf<A>>
STRIDED_PORTABLE auto operator-(const A& a) {
  return map(a, [](Position, T x) { return -x; });
}

template <class A, class Factor, class T = ValueOf<A>>
STRIDED_PORTABLE auto scaled(const A& a, Factor factor) {
  return map(a, [factor](Position, T x) { return x * factor; });
}

// The lower triangle if `masked`, and otherwise the whole.
template <class A, class T = ValueOf<A>>
STRIDED_PORTABLE auto lower(const A& a, bool masked = true) {
  return map(a, [masked](Position p, T x) { return masked && p.above_diagonal() ? T{} : x; });
}

template <class A, class T = ValueOf<A>>
STRIDED_PORTABLE auto unit_lower(const A& a) {
  return map(a, [](Position p, T x) { return p.below_diagonal() ? x : p.on_diagonal() ? T{1} : T{}; });
}

template <class A, class T = ValueOf<A>>
STRIDED_PORTABLE auto upper(const A& a) {
  return map(a, [](Position p, T x) { return p.below_diagonal() ? T{} : x; });
}

// The elements of `below` under the diagonal, and those of `rest` elsewhere, as LU's factors are stored.
template <class A, class B, class T = ValueOf<A>>
STRIDED_PORTABLE auto join_triangles(const A& below, const B& rest) {
  return zip(below, rest, [](Position p, T x, T y) { return p.below_diagonal() ? x : y; });
}

// Sets every tile of `out`, and ends in a barrier. A tile of `source` may depend on no other tile of `out`.
template <class Team, class Out, class Source>
STRIDED_PORTABLE void assign(const Team& team, Out&& out, const Source& source) {
  for_each_tile(team, out.down(), out.across(), [&](int i, int j) { out.set(i, j, source.get(i, j)); });
  team.sync();
}

// Sets `out` to a multiple of the identity, and ends in a barrier.
template <class Team, class Out>
STRIDED_PORTABLE void assign_identity(const Team& team, Out& out, ValueOf<Out> value = ValueOf<Out>{1}) {
  using Block = BlockOf<Out>;
  for_each_tile(team, out.down(), out.across(), [&](int i, int j) {
    Block tile{};
    STRIDED_UNROLL
    for (int r = 0; r < Block::kRows; ++r) {
      if (i == j && i * Block::kRows + r < lesser(out.rows, out.columns)) tile.at[r][r] = value;
    }
    out.set(i, j, tile);
  });
  team.sync();
}

// Sets a square matrix from source(i, j), its tiles on and below the diagonal, and mirrors the elements below the
// diagonal as their conjugates. It ends in a barrier.
template <class Team, class Out, class Source>
STRIDED_PORTABLE void assign_mirrored(const Team& team, Out& out, Source source) {
  using Block = BlockOf<Out>;
  for_each_lower_tile(team, out.down(), [&](int i, int j) {
    Block tile = source(i, j);
    if (i == j) {
      for_each_element<Block::kRows, Block::kRows>([&](int r, int c) {
        if (r < c) tile.at[r][c] = conj(tile.at[c][r]);
      });
    } else {
      out.set(j, i, transpose<true>(tile));
    }
    out.set(i, j, tile);
  });
  team.sync();
}

// Calls visit(index, element) for this thread's share of a matrix's diagonal.
template <class Team, class A, class Visit>
STRIDED_PORTABLE void for_each_diagonal(const Team& team, const A& a, Visit visit) {
  constexpr int kTile = BlockOf<A>::kRows;
  for_each(team, 0, lesser(a.down(), a.across()), [&](int k) {
    const auto tile = a.get(k, k);
    STRIDED_UNROLL
    for (int r = 0; r < kTile; ++r) {
      if (k * kTile + r < lesser(a.rows, a.columns)) visit(k * kTile + r, tile.at[r][r]);
    }
  });
}

// The place of the first zero on the diagonal, from 1, or 0.
template <class Team, class A>
STRIDED_PORTABLE int first_zero_on_diagonal(Team& team, const A& a) {
  int zero = a.rows;
  for_each_diagonal(team, a, [&](int k, ValueOf<A> value) { zero = is_zero(value) ? lesser(zero, k) : zero; });
  zero = team.reduce(zero, [](int x, int y) { return lesser(x, y); });
  return zero < a.rows ? zero + 1 : 0;
}

// The largest sum of abs1() down a column.
template <class Team, class A>
STRIDED_PORTABLE Real<ValueOf<A>> norm1(Team& team, const A& a) {
  using Block = BlockOf<A>;
  using R = Real<ValueOf<A>>;
  R largest = 0;
  for_each(team, 0, a.across(), [&](int j) {
    R sums[Block::kColumns] = {};
    for_each(Solo{}, 0, a.down(), [&](int i) {
      const Block tile = a.get(i, j);
      for_each_element<Block::kRows, Block::kColumns>([&](int r, int c) { sums[c] += abs1(tile.at[r][c]); });
    });
    STRIDED_UNROLL
    for (const R sum : sums) largest = max_or_nan(largest, sum);
  });
  return team.reduce(largest, Largest{});
}

}  // namespace strided::small
