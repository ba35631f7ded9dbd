// The compact route for sums. Its code is short, because a small sum mostly waits for that to be fetched.
#include "strided/device/seating.cuh"
#include "strided/reduce/sum.cuh"
#include "strided/reduce/sum_routes.h"

namespace strided::reduce {
namespace {

template <class T>
struct Params {
  Sum<T, false> op;
  const T* x;
  int outputs, length;
  Seating seating;
  ShortNest<kCompactRank, 2> kept;
  ShortNest<kCompactRank, 1> reduced;
};

template <class T, int kRank>
__global__ void __launch_bounds__(kCompactThreads) sum_compact_kernel(const __grid_constant__ Params<T> p) {
  __shared__ Wide<T> sums[kCompactThreads];
  let_next_kernel_start();
  const int thread = blockIdx.x * blockDim.x + threadIdx.x, output = p.seating.output(thread);
  const int adjacent = p.seating.adjacent(), lanes = p.seating.lanes(), lane = p.seating.lane(thread);
  const int length = output < p.outputs ? p.length : 0;
  const uint4 base = p.kept.template offsets<kCompactRank>(output);
  wait_for_last_kernel();

  Wide<T> sum{};
#pragma unroll 1
  for (int first = lane; first < length; first += kGroup * lanes) {
    Group<T> values = {};
#pragma unroll
    for (int u = 0; u < kGroup; ++u) {
      const T* from = p.x + (base.x + p.reduced.template offsets<kRank>(first + u * lanes).x);
      if (first + u * lanes < length) values[u] = *from;
    }
    p.op.absorb(sum, values, kGroup, 0);
  }
#pragma unroll 1
  for (int half = lanes * adjacent / 2; half >= adjacent; half /= 2) {
    if (half < 32) {
      sum += shuffle_xor(sum, half);
      continue;
    }
    const int place = threadIdx.x & (lanes * adjacent - 1);
    if (place >= half && place < 2 * half) sums[threadIdx.x] = sum;
    __syncthreads();
    if (place < half) sum += sums[threadIdx.x + half];
  }
  if (lane == 0 && length != 0) p.op.finish(sum, base.y);
}

}  // namespace

void sum_compact(const Reduction& r, const Plan& plan, const SumOptions& options, const Buffers& buffers,
                 cudaStream_t stream) {
  const Axes<1> reduced = project(r.reduced, X);
  Axes<2> kept = project(r.kept, X, OUT);
  if (plan.along_result) sort_by_stride(kept, 1);
  const int threads = std::max(kThreads, plan.lanes);
  dispatch_floating(r.dtype, [&](auto zero) {
    using T = decltype(zero);
    const Params<T> p{{buffers.out, nullptr, options, static_cast<double>(r.length())},
                      static_cast<const T*>(buffers.x),
                      static_cast<int>(r.outputs()),
                      static_cast<int>(r.length()),
                      Seating(plan.adjacent, plan.lanes),
                      ShortNest<kCompactRank, 2>(kept),
                      ShortNest<kCompactRank, 1>(reduced)};
    launch<Start::early>(reduced.size() > 1 ? sum_compact_kernel<T, kCompactRank> : sum_compact_kernel<T, 1>,
                         ceil_div(r.outputs() * plan.lanes, threads), threads, 0, stream, p);
  });
}

}  // namespace strided::reduce
