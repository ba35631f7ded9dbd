// The shallow route, for many results of a few terms each. Such a product is a copy with some arithmetic on the way, so
// nothing is staged: a thread takes a run of results, and the L1 cache serves what neighbours read in common.
#include "strided/gemm/epilogue.cuh"
#include "strided/gemm/routes/shallow/plan.h"

namespace strided::gemm::shallow {
namespace {

template <class T>
struct Params {
  Typed<T> io;
  ShortNest<kRank, 4> starts;
  unsigned run_bytes[3], runs, longer_runs, longer, shorter;
  int sum_stride[2], terms;
  bool conj_a, conj_b;
};

// With kOneB, B does not move along a run.
template <class T, int kRun, bool kOneB>
__global__ void __launch_bounds__(kFlatThreads, 4) shallow_kernel(const __grid_constant__ Params<T> p) {
  let_next_kernel_start();
  const unsigned run = blockIdx.x * kFlatThreads + threadIdx.x;
  const uint4 start = p.starts.template offsets<kRank>(run);
  const unsigned length = start.w < p.longer_runs ? p.longer : p.shorter;
  wait_for_last_kernel();
  if (run >= p.runs || length == 0) return;

  // A short run repeats its last result, which takes fewer instructions than leaving the rest out.
  const auto along = [&](auto* from, int operand, int u) {
    using Byte = std::conditional_t<std::is_same_v<decltype(from), T*>, char, const char>;
    const uint64_t bytes = uint64_t{min(unsigned(u), length - 1)} * p.run_bytes[operand];
    return reinterpret_cast<decltype(from)>(reinterpret_cast<Byte*>(from) + bytes);
  };
  const T *a = p.io.a + start.x, *b = p.io.b + start.y;
  Wide<T> sums[kRun] = {};
#pragma unroll 1
  for (int term = 0; term < p.terms; ++term, a += p.sum_stride[A], b += p.sum_stride[B]) {
    T left[kRun], right[kOneB ? 1 : kRun];
#pragma unroll
    for (int u = 0; u < kRun; ++u) {
      left[u] = *along(a, A, u);
      if (u == 0 || !kOneB) right[u] = *along(b, B, u);
    }
#pragma unroll
    for (int u = 0; u < kRun; ++u)
      add_product(sums[u], conj_if(p.conj_a, widen(left[u])), conj_if(p.conj_b, widen(right[kOneB ? 0 : u])));
  }
#pragma unroll
  for (int u = 0; u < kRun; ++u) *along(p.io.c + start.z, C, u) = narrow<T>(p.io.scaled(sums[u]));
}

}  // namespace

void run(const Plan& plan, const Operands& operands, cudaStream_t stream) {
  const Product& core = plan.core;
  const Runs<3> runs = plan.runs();
  const Axis<3> sum = first(core.k);
  dispatch_floating(core.dtype, [&](auto zero) {
    using T = decltype(zero);
    Params<T> p{Typed<T>(operands), ShortNest<kRank, 4>(runs.starts)};
    for (int i : {A, B, C}) p.run_bytes[i] = runs.step[i] * sizeof(T);
    for (int i : {A, B}) p.sum_stride[i] = sum.stride[i];
    p.runs = count(runs.starts);
    p.longer_runs = runs.longer_runs;
    p.longer = runs.longer;
    p.shorter = runs.shorter;
    p.terms = sum.size;
    p.conj_a = core.conj[A];
    p.conj_b = core.conj[B];
    constexpr int kRun = longest_run(sizeof(T));
    const bool one_b = runs.step[B] == 0;
    const auto kernel = compiled_run(runs.longer, sizeof(T)) == kRun
                            ? (one_b ? shallow_kernel<T, kRun, true> : shallow_kernel<T, kRun, false>)
                            : (one_b ? shallow_kernel<T, kRun / 2, true> : shallow_kernel<T, kRun / 2, false>);
    launch_flat<Start::early>(kernel, p.runs, stream, p);
  });
}

}  // namespace strided::gemm::shallow
