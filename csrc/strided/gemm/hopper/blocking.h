// How Hopper's kernels cut strided matrices of a half type into blocks of 64 x 64.
//
// All the axes of a group (M, N or K) are laid end to end as runs of the first, each padded with zeros, so a block may
// cross from one run to the next.
#pragma once

#include "strided/core/layout.h"

namespace strided::gemm::hopper {

constexpr int kSide = 64;
constexpr int kLineBytes = 2 * kSide;
constexpr int kBlockBytes = kSide * kLineBytes;
constexpr int kStrip = 16;     // the lines that one warp moves, which lie within one run
constexpr int kThreads = 512;  // four warpgroups
constexpr int kGroupRank = 3;  // the most axes in a group

// A block whose lines may start anywhere needs one more vector for each, and a byte for its skew.
constexpr int kSideAreaBytes = kSide * (kVectorBytes + 1);

// A warp lays out its strip of a result, this many blocks long, in shared memory.
constexpr int staging_bytes(int blocks) { return kStrip * (blocks * kLineBytes + kVectorBytes); }

// Where things are in shared memory, in bytes. The blocks come first, in numbered slots.
struct Memory {
  static constexpr int kCapacity = 227 * 1024;
  static constexpr int kMostStages = 8;

  int stages = 0, ones = 0, side_area = 0, staging = 0, barriers = 0, bytes = 0;

  static constexpr Memory of(int stages, int slots, bool has_ones, int skewed_slots, int result_blocks) {
    Memory m{stages, slots * kBlockBytes};
    m.side_area = m.ones + (has_ones ? 8 * kLineBytes : 0);
    m.staging = m.side_area + skewed_slots * kSideAreaBytes;
    m.barriers = m.staging + 8 * staging_bytes(result_blocks);
    m.bytes = m.barriers + 16 * stages;
    return m;
  }
};

enum class Access : uint8_t {
  single = 1,  // elements per access; a block can be stored this way, but not loaded
  by2 = 2,
  by4 = 4,
  by8 = 8,
  skewed,  // aligned vectors, shifted in shared memory, because cp.async needs 4-byte alignment
  spans,   // stored by TMA, a strip at a time, where whole lines follow one another without a gap
  tma,     // loaded by TMA, through a tensor map
};

// Whether the kernels can index these groups: positions and the distance between lines are 32-bit numbers.
template <int N>
bool is_indexable(std::initializer_list<Axes<N>> groups) {
  return std::all_of(groups.begin(), groups.end(), [](const Axes<N>& group) {
    const Axis<N> run = first(group);
    return group.size() <= kGroupRank && round_up(run.size, kSide) * count(rest(group)) < INT32_MAX / 2 &&
           *std::max_element(run.stride.begin(), run.stride.end()) <= INT32_MAX;
  });
}

// How one operand is read or written. Of its two groups, `along` is the one that its lines run along.
struct Side {
  int along = 1;
  Access access = Access::single;
};

template <int N>
Side side_of(const Axes<N>& rows, const Axes<N>& columns, const Axes<N>& batch, int operand, int alignment,
             bool stores) {
  const auto is_line = [&](const Axes<N>& group) { return first(group).stride[operand] == 1; };
  Side side{is_line(rows) && !is_line(columns) ? 0 : 1};
  const Axes<N>& line = side.along == 0 ? rows : columns;
  if (!is_line(line)) return side;
  // A load fills the end of a vector with zeros, but a store has to end on one.
  int64_t strides = stores ? line[0].size : 0;
  for (const auto& axis : join(join(rest(line), side.along == 0 ? columns : rows), batch))
    strides |= axis.stride[operand];
  // Nothing follows a single line, so its last vector has to be whole too.
  if (strides == 0) strides = line[0].size;
  side.access = static_cast<Access>(std::min(alignment, alignment_of(2 * strides)) / 2);
  if (side.access == Access::single && (!stores || line.size() == 1)) side.access = Access::skewed;
  return side;
}

// A write that covers only part of a 32-byte sector takes the L2 cache several times as long as a whole one. Lines that
// end within sectors are best stored together, if they are adjacent and a tile of this many columns holds them whole.
template <int N>
bool suits_spans(const Axes<N>& across, const Axes<N>& along, int operand, int64_t columns) {
  const Axis<N> line = first(along);
  return line.stride[operand] == 1 && first(across).stride[operand] == line.size && line.size % 16 != 0 &&
         line.size <= columns && (along.size() == 1 || round_up(line.size, kSide) == columns);
}

// The padded length of a group's runs.
template <int N>
int64_t run_of(const Axes<N>& group, bool whole_blocks) {
  return round_up(first(group).size, whole_blocks ? kSide : kStrip);
}

template <int N>
int64_t blocks_of(const Axes<N>& group, int64_t run) {
  return ceil_div(run * count(rest(group)), kSide);
}

}  // namespace strided::gemm::hopper
