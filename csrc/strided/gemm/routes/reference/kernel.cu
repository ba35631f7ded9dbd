// The reference route: the definition, one thread per element of the result.
#include "strided/gemm/epilogue.cuh"
#include "strided/gemm/routes/reference/plan.h"

namespace strided::gemm::reference {
namespace {

template <class T>
struct Params {
  Typed<T> io;
  Nest<3> nest;  // the result's axes, then the sum's
  int result_rank, rank;
  int64_t outputs, terms;
  bool conj_a, conj_b;
};

template <class T>
__global__ void reference_kernel(const __grid_constant__ Params<T> p) {
  if (global_thread() >= p.outputs) return;
  const Offsets<3> base = p.nest(0, p.result_rank, global_thread());
  // Two levels keep the rounding error of a long sum near that of a tiled kernel.
  constexpr int64_t kRun = 1024;
  Wide<T> total{};
  for (int64_t start = 0; start < p.terms; start += kRun) {
    Wide<T> run{};
    for (int64_t k = start; k < min(start + kRun, p.terms); ++k) {
      const Offsets<3> term = p.nest(p.result_rank, p.rank, k);
      run += conj_if(p.conj_a, widen(p.io.a[base[A] + term[A]])) * conj_if(p.conj_b, widen(p.io.b[base[B] + term[B]]));
    }
    total += run;
  }
  p.io.store(base[C], total);
}

}  // namespace

void run(const Plan& plan, const Operands& operands, cudaStream_t stream) {
  const Product& p = plan.core;
  const Axes<3> result = collapse(join(join(p.n, p.m), p.batch), C);
  const Axes<3> all = join(result, p.k);
  dispatch_floating(p.dtype, [&](auto zero) {
    using T = decltype(zero);
    launch_flat(reference_kernel<T>, p.outputs(), stream,
                {Typed<T>(operands), Nest<3>(all), static_cast<int>(result.size()), static_cast<int>(all.size()),
                 p.outputs(), count(p.k), p.conj[A], p.conj[B]});
  });
}

}  // namespace strided::gemm::reference
