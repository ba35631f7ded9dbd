// The gradient of logsumexp. Threads go along dx in whole vectors, however its lines fall.
#include "strided/device/index.cuh"
#include "strided/reduce/functors/logsumexp.cuh"
#include "strided/reduce/kernels.h"

namespace strided::reduce {
namespace {

constexpr int kVectorsPerThread = 2;

template <class T>
struct Params {
  const T* x;
  const Wide<T>*out, *grad;
  T* dx;
  Indexer<3> lines;  // in x, the result and the incoming gradient
  Divisor64 length;
  int64_t step[3], elements;
};

// With kDense, x lies as dx does.
template <class T, bool kDense>
__global__ void __launch_bounds__(kFlatThreads) softmax_kernel(const __grid_constant__ Params<T> p) {
  constexpr int V = kPerVector<T>;
  const auto first_of = [](int u) {
    return ((int64_t{blockIdx.x} * kVectorsPerThread + u) * kFlatThreads + threadIdx.x) * V;
  };
  begin_early_kernel();
  T values[kVectorsPerThread][V];
#pragma unroll
  for (int u = 0; u < kVectorsPerThread; ++u) {
    if (kDense && first_of(u) + V <= p.elements) load_vectors(values[u], p.x + first_of(u));
  }
#pragma unroll
  for (int u = 0; u < kVectorsPerThread; ++u) {
    const int64_t left = p.elements - first_of(u);
    if (left <= 0) return;
    int64_t line = first_of(u);
    const int64_t position = p.length.divmod(line);
    const auto element = [&](const Offsets<3>& start, int64_t i, Wide<T> x) {
      return narrow<T>(p.grad[start[2] + i * p.step[2]] * exponential<T>(x - p.out[start[1] + i * p.step[1]]));
    };
    const Offsets<3> start = p.lines(line);
    const int64_t length = p.length.value;
    if (left < V || length < V) {
      // Lines that are shorter than a vector, and the end of dx.
      Offsets<3> at = start;
      int64_t i = position;
      T results[V];
#pragma unroll
      for (int v = 0; v < V; ++v) {
        if (v >= left) break;
        results[v] = element(at, i, widen(kDense && left >= V ? values[u][v] : p.x[at[0] + i * p.step[0]]));
        if (left < V) p.dx[first_of(u) + v] = results[v];
        if (++i == length) i = 0, at = p.lines(++line);
      }
      if (left >= V) store_vectors(p.dx + first_of(u), results);
      continue;
    }
    // The vector's first `own` elements are in this line, and the others in the next.
    const int own = min(length - position, int64_t{V});
    const Offsets<3> next = own < V ? p.lines(line + 1) : start;
    if constexpr (!kDense) {
#pragma unroll
      for (int v = 0; v < V; ++v)
        values[u][v] = p.x[v < own ? start[0] + (position + v) * p.step[0] : next[0] + (v - own) * p.step[0]];
    }
    T results[V];
    if (p.step[1] == 0) {
      const Wide<T> out[] = {p.out[start[1]], p.out[next[1]]}, grad[] = {p.grad[start[2]], p.grad[next[2]]};
#pragma unroll
      for (int v = 0; v < V; ++v) {
        const Wide<T> share = exponential<T>(widen(values[u][v]) - (v < own ? out[0] : out[1]));
        results[v] = narrow<T>((v < own ? grad[0] : grad[1]) * share);
      }
    } else {
#pragma unroll
      for (int v = 0; v < V; ++v)
        results[v] = element(v < own ? start : next, v < own ? position + v : v - own, widen(values[u][v]));
    }
    store_vectors(p.dx + first_of(u), results);
  }
}

}  // namespace

void scaled_softmax(const Reduction& r, const Buffers& buffers, Stream stream) {
  const Axis<5> line = first(r.axes);
  dispatch_real(r.dtype, [&](auto zero) {
    using T = decltype(zero);
    const bool dense = r.x_is_dense() && r.alignment == kVectorBytes;
    launch_flat<Start::early>(dense ? softmax_kernel<T, true> : softmax_kernel<T, false>,
                              ceil_div(count(r.axes), kPerVector<T> * kVectorsPerThread), stream,
                              {static_cast<const T*>(buffers.x),
                               static_cast<const Wide<T>*>(buffers.out),
                               static_cast<const Wide<T>*>(buffers.grad),
                               static_cast<T*>(buffers.dx),
                               Indexer<3>(project(rest(r.axes), X, OUT, GRAD)),
                               Divisor64(line.size),
                               {line.stride[X], line.stride[OUT], line.stride[GRAD]},
                               count(r.axes)});
  });
}

}  // namespace strided::reduce
