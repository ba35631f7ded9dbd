// The compact route, for products so small that they cost only a kernel's start. Its code is short, because that is
// fetched cold; it stages nothing and takes any strides; and one launch can run two products.
#include "strided/device/thread_map.cuh"
#include "strided/gemm/epilogue.cuh"
#include "strided/gemm/routes/compact/plan.h"

namespace strided::gemm::compact {
namespace {

template <class T>
struct Part {
  Typed<T> io;
  ShortNest<kResultRank> result;
  ShortNest<kSumRank> sum;
  Divisor32 bias_size;
  int outputs, terms;
  ThreadMap thread_map;
  bool conj_a, conj_b;

  Part(const Plan& plan, const Operands& operands)
      : io(operands),
        result(plan.order),
        sum(plan.core.k),
        bias_size(count(plan.core.n)),
        outputs(static_cast<int>(plan.core.outputs())),
        terms(static_cast<int>(count(plan.core.k))),
        thread_map(plan.adjacent, plan.lanes),
        conj_a(plan.core.conj[A]),
        conj_b(plan.core.conj[B]) {}

  int64_t blocks() const { return ceil_div(outputs, kThreads >> thread_map.lane_bits); }
};

template <class T>
struct Params {
  Part<T> parts[2];
  unsigned first_blocks;
};

template <class T, int kRank>
__global__ void __launch_bounds__(kThreads, 2) compact_kernel(const __grid_constant__ Params<T> params) {
  __shared__ Wide<T> sums[kThreads];
  let_next_kernel_start();
  const bool second = blockIdx.x >= params.first_blocks;
  const Part<T>& p = params.parts[second];
  const int thread = (blockIdx.x - (second ? params.first_blocks : 0)) * kThreads + threadIdx.x;
  const int lanes = p.thread_map.lanes(), lane = p.thread_map.lane(thread), output = p.thread_map.output(thread);
  const int terms = output < p.outputs ? p.terms : 0;
  const uint4 base = p.result.template offsets<kResultRank>(output);
  wait_for_last_kernel();

  Wide<T> sum{};
#pragma unroll 1
  for (int first = lane; first < terms; first += kInFlight * lanes) {
    T left[kInFlight] = {}, right[kInFlight] = {};
#pragma unroll
    for (int u = 0; u < kInFlight; ++u) {
      const uint4 at = p.sum.template offsets<kRank>(first + u * lanes);
      const T *a = p.io.a + (base.x + at.x), *b = p.io.b + (base.y + at.y);
      if (first + u * lanes < terms) left[u] = *a;
      if (first + u * lanes < terms) right[u] = *b;
    }
#pragma unroll
    for (int u = 0; u < kInFlight; ++u)
      add_product(sum, conj_if(p.conj_a, widen(left[u])), conj_if(p.conj_b, widen(right[u])));
  }
#pragma unroll 1
  for (int half = lanes / 2; half > 0; half /= 2) {
    if (lane >= half && lane < 2 * half) sums[threadIdx.x] = sum;
    __syncthreads();
    if (lane < half) sum += sums[threadIdx.x + (half << p.thread_map.adjacent_bits)];
  }
  if (lane != 0 || terms == 0) return;
  unsigned row = base.z;
  p.io.store(base.z, sum, p.io.is_bias ? p.bias_size.divmod(row) : base.z);
}

void run_parts(const Plan& first, const Operands& first_operands, const Plan& last, const Operands& last_operands,
               bool both, Stream stream) {
  const bool deep = first.core.k.size() > 1 || last.core.k.size() > 1;
  dispatch_floating(first.core.dtype, [&](auto zero) {
    using T = decltype(zero);
    Params<T> p{{Part<T>(first, first_operands), Part<T>(last, last_operands)}};
    p.first_blocks = p.parts[0].blocks();
    launch<Start::early>(deep ? compact_kernel<T, kSumRank> : compact_kernel<T, 1>,
                         p.first_blocks + (both ? p.parts[1].blocks() : 0), kThreads, 0, stream, p);
  });
}

}  // namespace

void run(const Plan& plan, const Operands& operands, Stream stream) {
  run_parts(plan, operands, plan, operands, false, stream);
}

void run_pair(const Plan& first, const Operands& first_operands, const Plan& second, const Operands& second_operands,
              Stream stream) {
  run_parts(first, first_operands, second, second_operands, true, stream);
}

}  // namespace strided::gemm::compact
