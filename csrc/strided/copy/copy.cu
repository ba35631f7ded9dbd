// Copies that go an element at a time, and the choice of kernel.
#include "strided/copy/copy.h"
#include "strided/device/index.cuh"

namespace strided {
namespace {

constexpr int kPerThread = 4, kSide = 32;
// A copy of so few blocks costs only its start.
constexpr int kFewBlocks = 128;

template <class T>
struct Params {
  const T* source;
  T* destination;
  bool conj;
  Indexer<2> outer;
  int64_t elements;

  // Of the transposing kernel: a row is contiguous in the source, and a column in the destination.
  Indexer<2> rows;
  int64_t row_count, columns, column_stride[2];
  Divisor64 down, across;
};

template <class T>
__global__ void __launch_bounds__(kFlatThreads) copy_elements_kernel(const __grid_constant__ Params<T> p) {
  let_next_kernel_start();
  const int64_t start = int64_t{blockIdx.x} * kPerThread * kFlatThreads + threadIdx.x;
  Offsets<2> at[kPerThread];
#pragma unroll
  for (int u = 0; u < kPerThread; ++u) {
    at[u] = p.outer(min(start + u * kFlatThreads, p.elements - 1));
    if (gridDim.x <= kFewBlocks) prefetch(p.source + at[u][FROM]);
  }
  wait_for_last_kernel();
  T values[kPerThread];
#pragma unroll
  for (int u = 0; u < kPerThread; ++u) values[u] = p.source[at[u][FROM]];
#pragma unroll
  for (int u = 0; u < kPerThread; ++u) {
    if (start + u * kFlatThreads < p.elements) p.destination[at[u][TO]] = conj_if(p.conj, values[u]);
  }
}

template <class T>
__global__ void __launch_bounds__(kFlatThreads) transpose_kernel(const __grid_constant__ Params<T> p) {
  constexpr int kWarps = kFlatThreads / kSide;
  __shared__ T tile[kSide][kSide + 1];
  begin_early_kernel();
  int64_t block = blockIdx.x;
  const int64_t first_column = p.across.split(block) * kSide, first_row = p.down.split(block) * kSide;
  const Offsets<2> base = p.outer(block);
  const int lane = threadIdx.x % kSide, warp = threadIdx.x / kSide;
  const int rows = min(p.row_count - first_row, int64_t{kSide}),
            columns = min(p.columns - first_column, int64_t{kSide});
  const Offsets<2> own_row = p.rows(first_row + min(lane, rows - 1));
  const T* from = p.source + base[FROM] + (first_column + min(lane, columns - 1)) * p.column_stride[FROM];
  T values[kSide / kWarps];
#pragma unroll
  for (int u = 0; u < kSide / kWarps; ++u) values[u] = from[shuffle(own_row[FROM], warp + u * kWarps)];
#pragma unroll
  for (int u = 0; u < kSide / kWarps; ++u) tile[warp + u * kWarps][lane] = values[u];
  __syncthreads();
  T* to = p.destination + base[TO] + own_row[TO] + first_column * p.column_stride[TO];
#pragma unroll
  for (int column = warp; column < kSide; column += kWarps) {
    if (lane < rows && column < columns) to[column * p.column_stride[TO]] = conj_if(p.conj, tile[lane][column]);
  }
}

template <class T>
void copy_as(const Axes<2>& axes, bool conj, const void* source, void* destination, cudaStream_t stream) {
  Params<T> p{static_cast<const T*>(source), static_cast<T*>(destination), conj, Indexer<2>(axes), count(axes)};
  const auto nearest = std::min_element(axes.begin(), axes.end(), [](const Axis<2>& a, const Axis<2>& b) {
    return static_cast<uint64_t>(a.stride[FROM] - 1) < static_cast<uint64_t>(b.stride[FROM] - 1);
  });
  const Axes<2> rows(axes.begin(), nearest);
  // Where a block's elements come from few lines of the source, the L1 cache does the transposing.
  if (count(rows) < 24 || nearest->size < 12)
    return launch_flat<Start::early>(copy_elements_kernel<T>, ceil_div(p.elements, kPerThread), stream, p);
  const Axes<2> outer(nearest + 1, axes.end());
  const int64_t down = ceil_div(count(rows), kSide), across = ceil_div(nearest->size, kSide);
  p.outer = Indexer<2>(outer);
  p.rows = Indexer<2>(rows);
  p.row_count = count(rows);
  p.columns = nearest->size;
  std::copy(nearest->stride.begin(), nearest->stride.end(), p.column_stride);
  p.down = Divisor64(down);
  p.across = Divisor64(across);
  launch<Start::early>(transpose_kernel<T>, count(outer) * down * across, kFlatThreads, 0, stream, p);
}

}  // namespace

void copy(const Axes<2>& axes, Dtype dtype, bool conj, const void* source, void* destination, cudaStream_t stream) {
  const Axis<2> line = first(axes);
  // The kernel for lines is longer, and so slower to start.
  if (!conj && line.stride[FROM] == 1 && line.stride[TO] == 1 && line.size * size_of(dtype) >= 32 &&
      count(axes) > kFewBlocks * kPerThread * kFlatThreads)
    return copy_lines(axes, size_of(dtype), source, destination, stream);
  dispatch_floating(dtype, [&](auto zero) {
    using T = std::conditional_t<kIsHalf<decltype(zero)>, uint16_t, decltype(zero)>;
    copy_as<T>(axes, conj, source, destination, stream);
  });
}

}  // namespace strided
