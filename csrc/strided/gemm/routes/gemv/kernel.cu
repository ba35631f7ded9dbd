// The gemv route. Such a product uses each element of its large tensor once, so nothing is staged, and what counts is
// how few instructions move those elements.
#include "strided/device/thread_map.cuh"
#include "strided/gemm/epilogue.cuh"
#include "strided/gemm/routes/gemv/plan.h"

namespace strided::gemm::gemv {
namespace {

template <class T>
struct Params {
  Typed<T> io;
  ShortNest<kRank, 4> starts;
  ThreadMap thread_map;
  int runs, longer_runs, longer, shorter, run_step[3];
  int terms, term_step[2];  // a term of the dot form is a vector
};

// One thread's results, and its share of their sums.
template <class T>
struct Work {
  const T *a, *b;
  unsigned c;
  int lane, length, terms;

  STRIDED_INLINE explicit Work(const Params<T>& p) : lane(p.thread_map.lane(threadIdx.x)) {
    const int run = blockIdx.x * (kThreads >> p.thread_map.lane_bits) + p.thread_map.output(threadIdx.x);
    const uint4 start = p.starts.template offsets<kRank>(run);
    a = advance(p.io.a + start.x, p.term_step[A], lane);
    b = advance(p.io.b + start.y, p.term_step[B], lane);
    c = start.z;
    length = run >= p.runs ? 0 : start.w < p.longer_runs ? p.longer : p.shorter;
    terms = length == 0 ? 0 : (p.terms - lane + p.thread_map.lanes() - 1) >> p.thread_map.lane_bits;
  }

  STRIDED_INLINE void next_term(const Params<T>& p) {
    a = advance(a, p.term_step[A], p.thread_map.lanes());
    b = advance(b, p.term_step[B], p.thread_map.lanes());
  }

  // A short run repeats its last result, which takes fewer instructions than leaving the rest out.
  STRIDED_INLINE int along(const Params<T>& p, int operand, int u) const {
    return min(u, length - 1) * p.run_step[operand];
  }
};

// Vectors move as words, since the compiler may split an array of a half type.
template <class T>
STRIDED_INLINE uint4 read_vector(const T* from) {
  return *reinterpret_cast<const uint4*>(from);
}

template <class T>
STRIDED_INLINE Wide<T> element(const uint4& vector, int index) {
  T values[kPerVector<T>];
  memcpy(values, &vector, sizeof vector);
  return widen(values[index]);
}

// With kOneB, B does not move along a run.
template <class T, bool kOneB>
__global__ void __launch_bounds__(kThreads, 4) dot_kernel(const __grid_constant__ Params<T> p) {
  let_next_kernel_start();
  Work<T> work(p);
  wait_for_last_kernel();

  Wide<T> sums[kRun] = {};
#pragma unroll 1
  for (int term = 0; term < work.terms; ++term, work.next_term(p)) {
    uint4 left[kRun], right[kOneB ? 1 : kRun];
#pragma unroll
    for (int u = 0; u < kRun; ++u) {
      left[u] = read_vector(advance(work.a, work.along(p, A, u)));
      if (u == 0 || !kOneB) right[u] = read_vector(advance(work.b, work.along(p, B, u)));
    }
#pragma unroll
    for (int i = 0; i < kRun * kPerVector<T>; ++i) {
      const int u = i % kRun, v = i / kRun;
      sums[u] += element<T>(left[u], v) * element<T>(right[kOneB ? 0 : u], v);
    }
  }
  const int lanes = p.thread_map.lanes();
#pragma unroll 1
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
#pragma unroll
    for (Wide<T>& sum : sums) sum += shuffle_xor(sum, distance);
  }
  // Every lane has every sum, so they take turns to store them.
#pragma unroll 1
  for (int u = work.lane; u < work.length; u += lanes) {
    Wide<T> own = sums[0];
#pragma unroll
    for (int other = 1; other < kRun; ++other) own = u == other ? sums[other] : own;
    p.io.store(work.c + u * p.run_step[C], own);
  }
}

// A does not move along a run. Lanes share a sum only where a run is one vector.
template <class T, int kVectors>
__global__ void __launch_bounds__(kThreads, kVectors == 1 ? 4 : 3) axpy_kernel(const __grid_constant__ Params<T> p) {
  constexpr int V = kPerVector<T>, kInFlight = kVectors == 1 ? 4 : 2;
  let_next_kernel_start();
  Work<T> work(p);
  wait_for_last_kernel();

  Wide<T> sums[kVectors][V] = {};
  const auto add_terms = [&](auto terms) {
    uint4 left[terms()];
    T right[terms()][kVectors];
#pragma unroll
    for (int t = 0; t < terms(); ++t, work.next_term(p)) {
      left[t] = read_vector(work.a);
#pragma unroll
      for (int u = 0; u < kVectors; ++u) right[t][u] = *(u == 0 ? work.b : advance(work.b, work.along(p, B, u)));
    }
#pragma unroll
    for (int i = 0; i < terms() * kVectors * V; ++i) {
      const int t = i / (kVectors * V), u = i / V % kVectors, v = i % V;
      sums[u][v] += element<T>(left[t], v) * widen(right[t][u]);
    }
  };
#pragma unroll 1
  for (; work.terms >= kInFlight; work.terms -= kInFlight) add_terms(std::integral_constant<int, kInFlight>{});
#pragma unroll 1
  for (; work.terms > 0; --work.terms) add_terms(std::integral_constant<int, 1>{});

  if constexpr (kVectors == 1) {
    __shared__ Wide<T> shares[V][kThreads];
#pragma unroll 1
    for (int half = p.thread_map.lanes() / 2; half > 0; half /= 2) {
      if (work.lane >= half && work.lane < 2 * half) {
#pragma unroll
        for (int v = 0; v < V; ++v) shares[v][threadIdx.x] = sums[0][v];
      }
      __syncthreads();
      if (work.lane >= half) continue;
#pragma unroll
      for (int v = 0; v < V; ++v) sums[0][v] += shares[v][threadIdx.x + (half << p.thread_map.adjacent_bits)];
    }
    if (work.lane != 0) return;
  }
  const auto store = [&](auto finish) {
#pragma unroll
    for (int u = 0; u < kVectors; ++u) {
      T values[V];
#pragma unroll
      for (int v = 0; v < V; ++v) values[v] = narrow<T>(finish(u, v));
      uint4 vector;
      memcpy(&vector, values, sizeof vector);
      if (u < work.length) *reinterpret_cast<uint4*>(p.io.c + (work.c + u * p.run_step[C])) = vector;
    }
  };
  if (!p.io.adds) return store([&](int u, int v) { return p.io.scaled(sums[u][v]); });
  uint4 addends[kVectors] = {};
#pragma unroll
  for (int u = 0; u < kVectors; ++u) {
    if (u < work.length) addends[u] = read_vector(p.io.addends() + (work.c + u * p.run_step[C]));
  }
  store([&](int u, int v) { return p.io.added(sums[u][v], element<T>(addends[u], v)); });
}

}  // namespace

void run(const Plan& plan, const Operands& operands, cudaStream_t stream) {
  const Runs<3> runs = plan.runs();
  const auto small = [](int64_t value) { return static_cast<int>(value); };
  dispatch_real(plan.core.dtype, [&](auto zero) {
    using T = decltype(zero);
    const Axis<3> sum = first(in_vectors(plan.core.k, plan.form == Form::dot ? kPerVector<T> : 1));
    const Params<T> p{Typed<T>(operands),
                      ShortNest<kRank, 4>(runs.starts),
                      ThreadMap(plan.adjacent, plan.lanes),
                      small(count(runs.starts)),
                      small(runs.longer_runs),
                      runs.longer,
                      runs.shorter,
                      {small(runs.step[A]), small(runs.step[B]), small(runs.step[C])},
                      small(sum.size),
                      {small(sum.stride[A]), small(sum.stride[B])}};
    const auto kernel = plan.form == Form::dot ? (runs.step[B] == 0 ? dot_kernel<T, true> : dot_kernel<T, false>)
                        : plan.per_thread == 1 ? axpy_kernel<T, 1>
                                               : axpy_kernel<T, kRun>;
    launch<Start::early>(kernel, ceil_div(p.runs, kThreads / plan.lanes), kThreads, 0, stream, p);
  });
}

}  // namespace strided::gemm::gemv
