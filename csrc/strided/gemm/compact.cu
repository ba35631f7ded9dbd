// The compact route, for products so small that they cost only a kernel's start. Its code is short, because that is
// fetched cold; it stages nothing and takes any strides; and one launch can run two products.
#include "strided/device/seating.cuh"
#include "strided/gemm/typed.cuh"

namespace strided::gemm {
namespace {

template <class T>
struct Part {
  Typed<T> io;
  const T* bias;
  ShortNest<kCompactResultRank> result;
  ShortNest<kCompactSumRank> sum;
  Divisor32 bias_size;
  int outputs, terms;
  Seating seating;
  bool conj_a, conj_b;

  Part(const Plan& plan, const Operands& operands)
      : io(operands),
        bias(static_cast<const T*>(operands.bias)),
        result(plan.order),
        sum(plan.core.k),
        bias_size(count(plan.core.n)),
        outputs(static_cast<int>(plan.core.outputs())),
        terms(static_cast<int>(count(plan.core.k))),
        seating(plan.items, plan.lanes),
        conj_a(plan.core.conj[A]),
        conj_b(plan.core.conj[B]) {}

  int64_t blocks() const { return ceil_div(outputs, kCompactThreads >> seating.lane_bits); }
};

template <class T>
struct Params {
  Part<T> parts[2];
  unsigned first_blocks;
};

template <class T, int kRank>
__global__ void __launch_bounds__(kCompactThreads, 2) compact_kernel(const __grid_constant__ Params<T> params) {
  __shared__ Wide<T> sums[kCompactThreads];
  let_next_kernel_start();
  const bool second = blockIdx.x >= params.first_blocks;
  const Part<T>& p = params.parts[second];
  const int thread = (blockIdx.x - (second ? params.first_blocks : 0)) * kCompactThreads + threadIdx.x;
  const int lanes = p.seating.lanes(), lane = p.seating.lane(thread), output = p.seating.output(thread);
  const int terms = output < p.outputs ? p.terms : 0;
  const uint4 base = p.result.template offsets<kCompactResultRank>(output);
  wait_for_last_kernel();

  Wide<T> sum{};
#pragma unroll 1
  for (int first = lane; first < terms; first += kCompactInFlight * lanes) {
    T left[kCompactInFlight] = {}, right[kCompactInFlight] = {};
#pragma unroll
    for (int u = 0; u < kCompactInFlight; ++u) {
      const uint4 at = p.sum.template offsets<kRank>(first + u * lanes);
      const T *a = p.io.a + (base.x + at.x), *b = p.io.b + (base.y + at.y);
      if (first + u * lanes < terms) left[u] = *a;
      if (first + u * lanes < terms) right[u] = *b;
    }
#pragma unroll
    for (int u = 0; u < kCompactInFlight; ++u)
      add_product(sum, conj_if(p.conj_a, widen(left[u])), conj_if(p.conj_b, widen(right[u])));
  }
#pragma unroll 1
  for (int half = lanes / 2; half > 0; half /= 2) {
    if (lane >= half && lane < 2 * half) sums[threadIdx.x] = sum;
    __syncthreads();
    if (lane < half) sum += sums[threadIdx.x + (half << p.seating.adjacent_bits)];
  }
  if (lane != 0 || terms == 0) return;
  if (p.bias == nullptr) return p.io.store(base.z, sum);
  unsigned row = base.z;
  p.io.c[base.z] = narrow<T>(p.io.scaled(sum) + widen(p.bias[p.bias_size.split(row)]));
}

}  // namespace

void run_compact(std::initializer_list<CompactJob> jobs, cudaStream_t stream) {
  const CompactJob &first = jobs.begin()[0], &last = jobs.end()[-1];
  const bool deep = first.plan.core.k.size() > 1 || last.plan.core.k.size() > 1;
  dispatch_floating(first.plan.core.dtype, [&](auto zero) {
    using T = decltype(zero);
    Params<T> p{{Part<T>(first.plan, first.operands), Part<T>(last.plan, last.operands)}};
    p.first_blocks = p.parts[0].blocks();
    launch<Start::early>(deep ? compact_kernel<T, kCompactSumRank> : compact_kernel<T, 1>,
                         p.first_blocks + (jobs.size() > 1 ? p.parts[1].blocks() : 0), kCompactThreads, 0, stream, p);
  });
}

}  // namespace strided::gemm
