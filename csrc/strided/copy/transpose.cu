// Transposes in registers. A thread reads a square tile as one vector for each row, and writes it as one for each
// column, so both sides move whole sectors with no shared memory and no barrier.
#include "strided/copy/copy.h"
#include "strided/device/index.cuh"

namespace strided {
namespace {

// The most axes in a group.
constexpr int kRank = 3;
// Beside the two ends' offsets, a group counts the elements along its first axis.
constexpr int ALONG = 2;
constexpr int kBlockBits = log2_of(kFlatThreads), kWarpBits = 5;

// The rows follow one another in the destination, and the columns in the source. Positions count thread tiles.
struct Group {
  ShortNest<kRank> nest;
  unsigned positions;
  int length, stride;  // of the first axis; the stride is that of the end at which it is not contiguous
};

struct Params {
  const void* source;
  void* destination;
  Group rows, columns;
  ShortNest<kRank, 2> outer;
  Divisor32 across, down;
  int block_column_bits, warp_column_bits;  // the rest of a thread's number picks its row
  bool conj;
};

// The first `valid` elements of a vector. They go as words, since the compiler may split an array of half types.
template <class Word, class T>
STRIDED_INLINE Word read_part(const T* from, int valid) {
  T values[sizeof(Word) / sizeof(T)] = {};
#pragma unroll
  for (int i = 0; i < std::extent_v<decltype(values)>; ++i) {
    if (i < valid) values[i] = from[i];
  }
  Word word;
  memcpy(&word, values, sizeof word);
  return word;
}

template <class Word, class T>
STRIDED_INLINE void write_part(T* to, Word word, int valid) {
  T values[sizeof(Word) / sizeof(T)];
  memcpy(values, &word, sizeof word);
#pragma unroll
  for (int i = 0; i < std::extent_v<decltype(values)>; ++i) {
    if (i < valid) to[i] = values[i];
  }
}

template <class T, class Word>
__global__ void __launch_bounds__(kFlatThreads, 4) transpose_vectors_kernel(const __grid_constant__ Params p) {
  constexpr int V = sizeof(Word) / sizeof(T);
  let_next_kernel_start();
  const auto low = [](unsigned value, int bits) { return value & ((1U << bits) - 1); };
  const unsigned lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int more_column_bits = p.block_column_bits - p.warp_column_bits;
  unsigned block = blockIdx.x;
  const unsigned column = p.across.divmod(block) << p.block_column_bits |
                          low(warp, more_column_bits) << p.warp_column_bits | low(lane, p.warp_column_bits);
  const unsigned row = p.down.divmod(block) << (kBlockBits - p.block_column_bits) |
                       warp >> more_column_bits << (kWarpBits - p.warp_column_bits) | lane >> p.warp_column_bits;
  const uint4 r = p.rows.nest.offsets<kRank>(row), c = p.columns.nest.offsets<kRank>(column),
              base = p.outer.offsets<kRank>(block);
  const T* from = static_cast<const T*>(p.source) + (base.x + r.x + c.x);
  T* to = static_cast<T*>(p.destination) + (base.y + r.y + c.y);
  const int rows = p.rows.length - r.z, columns = p.columns.length - c.z;
  wait_for_last_kernel();
  if (row >= p.rows.positions || column >= p.columns.positions) return;

  Word words[V] = {};
  if (columns >= V) {
#pragma unroll
    for (int i = 0; i < V; ++i) {
      if (i < rows) words[i] = *reinterpret_cast<const Word*>(advance(from, p.rows.stride, i));
    }
  } else {
#pragma unroll
    for (int i = 0; i < V; ++i) words[i] = read_part<Word>(advance(from, p.rows.stride, i), i < rows ? columns : 0);
  }
  T tile[V][V], turned[V][V];
  memcpy(tile, words, sizeof tile);
#pragma unroll
  for (int i = 0; i < V * V; ++i) turned[i / V][i % V] = conj_if(p.conj, tile[i % V][i / V]);
  memcpy(words, turned, sizeof turned);
  if (rows >= V) {
#pragma unroll
    for (int i = 0; i < V; ++i) {
      if (i < columns) *reinterpret_cast<Word*>(to + int64_t{i} * p.columns.stride) = words[i];
    }
  } else {
#pragma unroll
    for (int i = 0; i < V; ++i) write_part(to + int64_t{i} * p.columns.stride, words[i], i < columns ? rows : 0);
  }
}

Group group_of(const Axes<2>& axes, int64_t side, int other_end) {
  Axes<3> nest;
  for (const auto& axis : axes) nest.push_back({axis.size, {axis.stride[FROM], axis.stride[TO], 0}});
  nest[0].size = round_up(nest[0].size, side);
  nest[0].stride[ALONG] = 1;
  nest = in_vectors(nest, side);
  return {ShortNest<kRank>(nest), static_cast<unsigned>(count(nest)), static_cast<int>(axes[0].size),
          static_cast<int>(axes[0].stride[other_end])};
}

}  // namespace

bool transpose_vectors(const Axes<2>& axes, Dtype dtype, bool conj, const void* source, void* destination,
                       cudaStream_t stream) {
  const auto* line = std::find_if(axes.begin(), axes.end(), [](const Axis<2>& a) { return a.stride[FROM] == 1; });
  if (line == axes.begin() || line == axes.end() || axes[0].stride[TO] != 1) return false;
  const int64_t width = size_of(dtype);
  int64_t strides = 0;
  for (const auto& axis : axes)
    strides |= (&axis == line ? 0 : axis.stride[FROM]) | (&axis == axes.begin() ? 0 : axis.stride[TO]);
  const int bytes =
      alignment_of(strides * width | reinterpret_cast<intptr_t>(source) | reinterpret_cast<intptr_t>(destination));
  const int64_t side = bytes / width;
  if (bytes < 8 || side < 2 || std::min(axes[0].size, line->size) < side) return false;

  const Axes<2> rows(axes.begin(), line);
  Axes<2> columns{*line}, outer, others(line + 1, axes.end());
  sort_by_stride(others, FROM);
  for (const auto& axis : others) (axis.stride[FROM] == count(columns) ? columns : outer).push_back(axis);
  if (std::max({rows.size(), columns.size(), outer.size()}) > kRank ||
      std::max(reach(axes, FROM), reach(axes, TO)) > INT32_MAX)
    return false;

  const Group by_rows = group_of(rows, side, FROM), by_columns = group_of(columns, side, TO);
  // A block is square, and a warp as nearly so as it can be, unless one side is too short for that.
  const auto bits_for = [](const Group& group) { return log2_of(next_power_of_two(group.positions)); };
  const int block_bits = std::max(std::min(kBlockBits / 2, bits_for(by_columns)), kBlockBits - bits_for(by_rows));
  const int warp_bits = std::max(std::min(kWarpBits / 2, block_bits), block_bits + kWarpBits - kBlockBits);
  const int64_t across = ceil_div(by_columns.positions, 1 << block_bits);
  const int64_t down = ceil_div(by_rows.positions, kFlatThreads >> block_bits);
  const auto kernel =
      width == 8 ? (dtype == Dtype::c64 ? transpose_vectors_kernel<Complex<float>, uint4>
                                        : transpose_vectors_kernel<uint64_t, uint4>)
      : width == 4
          ? (bytes == 8 ? transpose_vectors_kernel<uint32_t, uint2> : transpose_vectors_kernel<uint32_t, uint4>)
      : bytes == 8 ? transpose_vectors_kernel<uint16_t, uint2>
                   : transpose_vectors_kernel<uint16_t, uint4>;
  launch<Start::early>(kernel, count(outer) * down * across, kFlatThreads, 0, stream,
                       {source, destination, by_rows, by_columns, ShortNest<kRank, 2>(outer), Divisor32(across),
                        Divisor32(down), block_bits, warp_bits, conj});
  return true;
}

}  // namespace strided
