// Where a routine's matrices live. Each kind is a grid of down() x across() tiles, which get(i, j) and set(i, j, tile)
// move to and from registers. `rows` and `columns` are the true extents, and the tiles are padded with zeros.
#pragma once

#include "strided/linalg/small/algebra/tile.h"

namespace strided::small {

// The thread tier's matrix: a single tile that stays in registers.
template <class T, int N>
struct RegisterMatrix {
  using Block = Tile<T, N, N>;

  int rows, columns;
  Block tile;

  STRIDED_PORTABLE int down() const { return 1; }
  STRIDED_PORTABLE int across() const { return 1; }
  STRIDED_PORTABLE Block get(int /*i*/, int /*j*/) const { return tile; }
  STRIDED_PORTABLE void set(int /*i*/, int /*j*/, const Block& value) { tile = value; }
};

// The thread tier's right-hand sides, of which there may be any number. They stay staged, and each is a tile.
template <class T, int N>
struct ColumnMatrix {
  using Block = Tile<T, N, 1>;

  int rows, columns;
  T* data;
  int row_step, column_step;

  STRIDED_PORTABLE int down() const { return 1; }
  STRIDED_PORTABLE int across() const { return columns; }
  STRIDED_PORTABLE T& at(int row, int column) const { return data[row * row_step + column * column_step]; }

  STRIDED_PORTABLE Block get(int /*i*/, int j) const {
    Block value;
    for_each_element<N, 1>([&](int r, int c) { value.at[r][c] = at(r, j); });
    return value;
  }

  STRIDED_PORTABLE void set(int /*i*/, int j, const Block& value) const {
    for_each_element<N, 1>([&](int r, int c) { at(r, j) = value.at[r][c]; });
  }

  STRIDED_PORTABLE void swap_rows(int first, int second, int j) const {
    const T kept = at(first, j);
    at(first, j) = at(second, j);
    at(second, j) = kept;
  }
};

// Three tiles of complex128 at 4x4 would not fit in registers.
constexpr int tile_order(int element_bytes) { return element_bytes < 16 ? 4 : 2; }

// A lane keeps this many rows of a panel in registers, so a team should have a lane for each so many rows.
constexpr int kPanelRowsPerLane = 4;

// Rows are an odd number of 16-byte vectors apart, and every eighth starts one vector later still. Eight threads then
// meet different banks, whether they take adjacent rows or the tiles of one column.
constexpr int kSkewShift = 3, kSkewBytes = 16;

// The matrix of a team of threads, stored by rows in shared memory. A tile's row moves in 16-byte accesses.
template <class T>
struct SharedMatrix {
  static constexpr int kTile = tile_order(sizeof(T));
  using Block = Tile<T, kTile, kTile>;
  struct alignas(16) Row {
    T at[kTile];
  };

  int rows, columns;
  T* data;
  int pitch;
  bool writable = true;

  STRIDED_PORTABLE int down() const { return static_cast<int>(static_cast<unsigned>(rows + kTile - 1) / kTile); }
  STRIDED_PORTABLE int across() const { return static_cast<int>(static_cast<unsigned>(columns + kTile - 1) / kTile); }

  STRIDED_PORTABLE T& at(int row, int column) const { return data[row * pitch + (row >> kSkewShift) * kSkew + column]; }

  // The part of a row that lies in column j of the tiles.
  STRIDED_PORTABLE Row& row(int row, int j) const { return reinterpret_cast<Row&>(at(row, j * kTile)); }

  STRIDED_PORTABLE Block get(int i, int j) const {
    Block value;
    STRIDED_UNROLL
    for (int r = 0; r < kTile; ++r) {
      const Row line = tile_row(i, j, r);
      STRIDED_UNROLL
      for (int c = 0; c < kTile; ++c) value.at[r][c] = line.at[c];
    }
    return value;
  }

  STRIDED_PORTABLE void set(int i, int j, const Block& value) const {
    if (!writable) return;
    STRIDED_UNROLL
    for (int r = 0; r < kTile; ++r) {
      Row line;
      STRIDED_UNROLL
      for (int c = 0; c < kTile; ++c) line.at[c] = value.at[r][c];
      tile_row(i, j, r) = line;
    }
  }

  // A slice of a tile: one column of band i, or one row of column j of the tiles.
  using Slice = Tile<T, kTile, 1>;

  STRIDED_PORTABLE Slice get_column(int i, int column) const {
    Slice value;
    for_each_element<kTile, 1>([&](int r, int c) { value.at[r][c] = (&at(i * kTile, column))[r * pitch]; });
    return value;
  }

  STRIDED_PORTABLE void set_column(int i, int column, const Slice& value) const {
    if (writable)
      for_each_element<kTile, 1>([&](int r, int c) { (&at(i * kTile, column))[r * pitch] = value.at[r][c]; });
  }

  STRIDED_PORTABLE Slice get_row(int index, int j) const {
    const Row line = row(index, j);
    Slice value;
    for_each_element<kTile, 1>([&](int r, int c) { value.at[r][c] = line.at[r]; });
    return value;
  }

  STRIDED_PORTABLE void set_row(int index, int j, const Slice& value) const {
    Row line;
    for_each_element<kTile, 1>([&](int r, int c) { line.at[r] = value.at[r][c]; });
    if (writable) row(index, j) = line;
  }

  STRIDED_PORTABLE void swap_rows(int first, int second, int j) const {
    const Row upper = row(first, j), lower = row(second, j);
    row(first, j) = lower;
    row(second, j) = upper;
  }

 private:
  static constexpr int kSkew = kSkewBytes / sizeof(T);

  STRIDED_PORTABLE Row& tile_row(int i, int j, int r) const {
    return reinterpret_cast<Row&>((&at(i * kTile, j * kTile))[r * pitch]);
  }
};

// The teams of a warp take the same number of turns round a loop, so one that has finished must discard its results.
// A thread on its own leaves the loop instead.
template <class T>
STRIDED_PORTABLE void set_writable(SharedMatrix<T>& m, bool writable) {
  m.writable = writable;
}

template <class T, int N>
STRIDED_PORTABLE void set_writable(RegisterMatrix<T, N>& /*m*/, bool /*writable*/) {}

template <class M>
using BlockOf = typename std::decay_t<M>::Block;

template <class M>
using ValueOf = typename BlockOf<M>::Value;

}  // namespace strided::small
