// The gradient of logsumexp. Threads go along dx in whole vectors, however its lines fall. It has few instructions to
// spare, so it counts in 32 bits.
#include "strided/device/index.cuh"
#include "strided/reduce/functors/logsumexp.cuh"
#include "strided/reduce/kernels.h"

namespace strided::reduce {
namespace {

constexpr int kVectorsPerThread = 4;

// What the result does along a vector of dx.
enum class Line : uint8_t {
  reduced,  // stays put, but for one change of line; x lies as dx does
  kept,     // moves on, with one change of line at most; x lies as dx does
  any
};

template <class T>
struct Params {
  const T* x;
  const Wide<T>*out, *grad;
  T* dx;
  ShortNest<kSoftmaxRank> axes;       // in x, the result and the incoming gradient
  ShortNest<kSoftmaxRank - 1> lines;  // all but the first
  unsigned elements;
};

template <class T, Line kLine, int kLinesRank>
__global__ void __launch_bounds__(kFlatThreads) softmax_kernel(const __grid_constant__ Params<T> p) {
  constexpr int V = kPerVector<T>;
  const unsigned start = (blockIdx.x * kVectorsPerThread * kFlatThreads + threadIdx.x) * V;
  const auto share = [](T x, Wide<T> out, Wide<T> grad) { return narrow<T>(grad * exponential<T>(widen(x) - out)); };
  begin_early_kernel();
  if (kLine == Line::any || blockIdx.x + 1 == gridDim.x) {
#pragma unroll 4
    for (int i = 0; i < kVectorsPerThread * V; ++i) {
      const unsigned element = start - threadIdx.x * (V - 1) + i * kFlatThreads;
      const uint4 at = p.axes.template offsets<kSoftmaxRank>(element);
      if (element < p.elements) p.dx[element] = share(p.x[at.x], p.out[at.y], p.grad[at.z]);
    }
    return;
  }
  constexpr int kFetched = kLine == Line::kept ? V : 2;
  Vector<T, V> values[kVectorsPerThread];
  Wide<T> out[kVectorsPerThread][kFetched], grad[kVectorsPerThread][kFetched];
  int own[kVectorsPerThread];  // of a vector's elements, those in the line of its first
#pragma unroll
  for (int u = 0; u < kVectorsPerThread; ++u) {
    unsigned line = start + u * kFlatThreads * V;
    values[u] = *reinterpret_cast<const Vector<T, V>*>(p.x + line);
    const unsigned position = p.axes.size[0].divmod(line);
    own[u] = p.axes.size[0].value - position;
    const uint4 first = p.lines.template offsets<kLinesRank>(line);
    const uint4 next = p.lines.template offsets<kLinesRank>(own[u] < V ? line + 1 : line);
#pragma unroll
    for (int v = 0; v < kFetched; ++v) {
      const bool is_own = kLine == Line::kept ? v < own[u] : v == 0;
      const unsigned along = kLine == Line::reduced ? 0 : is_own ? position + v : v - own[u];
      out[u][v] = p.out[(is_own ? first : next).y + along * p.axes.stride[0][1]];
      grad[u][v] = p.grad[(is_own ? first : next).z + along * p.axes.stride[0][2]];
    }
  }
#pragma unroll
  for (int u = 0; u < kVectorsPerThread; ++u) {
    const auto pick = [&](const Wide<T>* from, int v) {
      return kLine == Line::kept ? from[v] : v < own[u] ? from[0] : from[1];
    };
    T results[V];
#pragma unroll
    for (int v = 0; v < V; ++v) results[v] = share(values[u].at[v], pick(out[u], v), pick(grad[u], v));
    store_vectors(p.dx + start + u * kFlatThreads * V, results);
  }
}

template <class T, Line kLine>
auto kernel_for(size_t lines_rank) {
  return lines_rank <= 1   ? softmax_kernel<T, kLine, 1>
         : lines_rank == 2 ? softmax_kernel<T, kLine, 2>
                           : softmax_kernel<T, kLine, kSoftmaxRank - 1>;
}

}  // namespace

void scaled_softmax(const Reduction& r, const Buffers& buffers, Stream stream) {
  Axes<3> axes = project(r.axes, X, OUT, GRAD);
  const size_t lines_rank = rest(axes).size();
  while (axes.size() < kSoftmaxRank) axes.push_back({});
  dispatch_real(r.dtype, [&](auto zero) {
    using T = decltype(zero);
    const bool dense = r.x_is_dense() && r.alignment == kVectorBytes && axes[0].size >= kPerVector<T>;
    const auto kernel = !dense                 ? softmax_kernel<T, Line::any, 1>
                        : r.inner_is_reduced() ? kernel_for<T, Line::reduced>(lines_rank)
                                               : kernel_for<T, Line::kept>(lines_rank);
    launch_flat<Start::early>(
        kernel, ceil_div(count(axes), kPerVector<T> * kVectorsPerThread), stream,
        {static_cast<const T*>(buffers.x), static_cast<const Wide<T>*>(buffers.out),
         static_cast<const Wide<T>*>(buffers.grad), static_cast<T*>(buffers.dx), ShortNest<kSoftmaxRank>(axes),
         ShortNest<kSoftmaxRank - 1>(rest(axes)), static_cast<unsigned>(count(axes))});
  });
}

}  // namespace strided::reduce
