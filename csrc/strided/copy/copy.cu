// Copies that go an element or a vector at a time, and the choice of kernel.
#include "strided/copy/copy.h"
#include "strided/device/runs.cuh"

namespace strided {
namespace {

constexpr int kSide = 32;
// A copy of so few blocks costs only its start.
constexpr int kFewBlocks = 128;

template <class T>
constexpr int kRun = sizeof(T) < kVectorBytes ? 8 : 4;

template <class T>
struct Ends {
  const T* source;
  T* destination;
  bool conj;
};

template <class T>
struct RunParams : Ends<T> {
  RunIndexer<2> runs;
};

template <class T>
__global__ void __launch_bounds__(kFlatThreads) copy_runs_kernel(const __grid_constant__ RunParams<T> p) {
  let_next_kernel_start();
  const auto run = p.runs(global_thread());
  const T* from = p.source + run.start[FROM];
  if (gridDim.x <= kFewBlocks) {
#pragma unroll 1
    for (int u = 0; u < run.length; ++u) prefetch(from + u * p.runs.step[FROM]);
  }
  wait_for_last_kernel();
  T values[kRun<T>];
#pragma unroll
  for (int u = 0; u < kRun<T>; ++u) {
    if (u < run.length) values[u] = from[u * p.runs.step[FROM]];
  }
#pragma unroll
  for (int u = 0; u < kRun<T>; ++u) {
    if (u < run.length) p.destination[run.start[TO] + u * p.runs.step[TO]] = conj_if(p.conj, values[u]);
  }
}

// Contiguous bytes that start on a vector at both ends.
struct SpanParams {
  const uint4* source;
  uint4* destination;
  int64_t vectors;
  unsigned last_pairs;  // of bytes, after the vectors
};

__global__ void __launch_bounds__(kFlatThreads) copy_span_kernel(const SpanParams p) {
  let_next_kernel_start();
  const int64_t at = global_thread();
  const bool whole = at < p.vectors, last = at < p.last_pairs;
  const auto* pair_from = reinterpret_cast<const uint16_t*>(p.source + p.vectors) + threadIdx.x;
  if (whole) prefetch(p.source + at);
  if (last) prefetch(pair_from);
  wait_for_last_kernel();
  const uint16_t pair = last ? *pair_from : 0;
  if (whole) p.destination[at] = p.source[at];
  if (last) reinterpret_cast<uint16_t*>(p.destination + p.vectors)[threadIdx.x] = pair;
}

void copy_span(int64_t bytes, const void* source, void* destination, cudaStream_t stream) {
  launch_flat<Start::early>(copy_span_kernel, ceil_div(bytes, kVectorBytes), stream,
                            {static_cast<const uint4*>(source), static_cast<uint4*>(destination), bytes / kVectorBytes,
                             static_cast<unsigned>(bytes % kVectorBytes / 2)});
}

// A row is contiguous in the source, and a column in the destination.
template <class T>
struct TransposeParams : Ends<T> {
  Indexer<2> outer, rows;
  int64_t row_count, columns, column_stride[2];
  Divisor64 down, across;
};

template <class T>
__global__ void __launch_bounds__(kFlatThreads) transpose_kernel(const __grid_constant__ TransposeParams<T> p) {
  constexpr int kWarps = kFlatThreads / kSide;
  __shared__ T tile[kSide][kSide + 1];
  begin_early_kernel();
  int64_t block = blockIdx.x;
  const int64_t first_column = p.across.divmod(block) * kSide, first_row = p.down.divmod(block) * kSide;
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
  const Ends<T> ends{static_cast<const T*>(source), static_cast<T*>(destination), conj};
  const auto nearest = std::min_element(axes.begin(), axes.end(), [](const Axis<2>& a, const Axis<2>& b) {
    return static_cast<uint64_t>(a.stride[FROM] - 1) < static_cast<uint64_t>(b.stride[FROM] - 1);
  });
  const Axes<2> rows(axes.begin(), nearest);
  // A tile in shared memory pays only if it is mostly full.
  if (count(rows) < 24 || nearest->size < 24) {
    const int most = std::clamp<int64_t>(count(axes) / (kFewBlocks * kFlatThreads), 1, kRun<T>);
    const RunIndexer<2> runs(runs_for_writing(axes, FROM, sizeof(T), most));
    return launch_flat<Start::early>(copy_runs_kernel<T>, runs.total, stream, {ends, runs});
  }
  const Axes<2> outer(nearest + 1, axes.end());
  const int64_t down = ceil_div(count(rows), kSide), across = ceil_div(nearest->size, kSide);
  launch<Start::early>(transpose_kernel<T>, count(outer) * down * across, kFlatThreads, 0, stream,
                       {ends,
                        Indexer<2>(outer),
                        Indexer<2>(rows),
                        count(rows),
                        nearest->size,
                        {nearest->stride[FROM], nearest->stride[TO]},
                        Divisor64(down),
                        Divisor64(across)});
}

// Takes contiguous lines in the widest pieces that all of them are aligned to. Returns the bytes in one.
int64_t widen_elements(Axes<2>& axes, int64_t width, intptr_t addresses) {
  int64_t offsets = axes[0].size;
  for (const auto& axis : rest(axes)) offsets |= axis.stride[FROM] | axis.stride[TO];
  const int64_t factor = std::max<int64_t>(1, alignment_of(offsets * width | addresses) / width);
  axes[0].size /= factor;
  for (size_t d = 1; d < axes.size(); ++d) {
    for (auto& stride : axes[d].stride) stride /= factor;
  }
  axes = collapse(std::move(axes), TO);
  return width * factor;
}

}  // namespace

void copy(Axes<2> axes, Dtype dtype, bool conj, const void* source, void* destination, cudaStream_t stream) {
  int64_t width = size_of(dtype);
  const Axis<2> line = first(axes);
  const bool has_lines = line.stride[FROM] == 1 && line.stride[TO] == 1;
  const auto addresses = reinterpret_cast<intptr_t>(source) | reinterpret_cast<intptr_t>(destination);
  if (!conj && line.size == count(axes) && (has_lines || line.size == 1) && addresses % kVectorBytes == 0)
    return copy_span(line.size * width, source, destination, stream);
  if (!conj && has_lines) {
    // The kernel for lines is longer, and so slower to start.
    if (line.size * width >= 32 && count(axes) > 4 * kFewBlocks * kFlatThreads)
      return copy_lines(axes, width, source, destination, stream);
    width = widen_elements(axes, width, addresses);
  }
  // A thread of that kernel takes up to 64 elements, which would leave a small copy to few multiprocessors.
  const bool is_large = count(axes) > 4 * kFewBlocks * kFlatThreads;
  if (!has_lines && is_large && transpose_vectors(axes, dtype, conj, source, destination, stream)) return;
  const auto run = conj && dtype == Dtype::c64    ? copy_as<Complex<float>>
                   : conj && dtype == Dtype::c128 ? copy_as<Complex<double>>
                   : width == 2                   ? copy_as<uint16_t>
                   : width == 4                   ? copy_as<uint32_t>
                   : width == 8                   ? copy_as<uint64_t>
                                                  : copy_as<uint4>;
  run(axes, conj, source, destination, stream);
}

}  // namespace strided
