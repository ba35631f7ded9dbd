#include "strided/gemm/epilogue.cuh"
#include "strided/gemm/split_k.h"

namespace strided::gemm {
namespace {

template <class T>
struct PartialParams {
  Typed<T> io;
  Indexer<2> result;
  int64_t outputs, parts;
  int lane_bits;
};

// `lanes` threads share an output, and their neighbours take its neighbours. The bounds leave registers for all of a
// round's loads to be in flight together.
template <class T>
__global__ void __launch_bounds__(kFlatThreads, 4) add_partials_kernel(const __grid_constant__ PartialParams<T> p) {
  begin_early_kernel();
  __shared__ Wide<T> sums[kFlatThreads];
  const int across = kFlatThreads >> p.lane_bits, lanes = 1 << p.lane_bits, lane = threadIdx.x / across;
  const int64_t output = int64_t{blockIdx.x} * across + (threadIdx.x & (across - 1));
  const bool live = output < p.outputs;
  const Offsets<2> offsets = p.result(live ? output : 0);
  const auto* partial = reinterpret_cast<const Wide<T>*>(p.io.a) + offsets[1];
  Wide<T> sum{};
#pragma unroll 8
  for (int64_t part = lane; part < p.parts; part += lanes) sum += partial[part * p.outputs];
  if (lanes > 1) {
    sums[threadIdx.x] = sum;
    __syncthreads();
    for (int other = 1; lane == 0 && other < lanes; ++other) sum += sums[threadIdx.x + other * across];
  }
  if (live && lane == 0) p.io.store(offsets[0], sum);
}

}  // namespace

void add_partials(const Axes<2>& axes, int64_t parts, Dtype dtype, const Operands& operands, cudaStream_t stream) {
  // Few outputs with many parts need several threads each to fill the chip.
  const int64_t outputs = count(axes);
  const int64_t lanes = next_power_of_two(std::min({int64_t{32}, parts / 8, (int64_t{1} << 17) / outputs}));
  dispatch_floating(dtype, [&](auto zero) {
    using T = decltype(zero);
    launch_flat<Start::early>(add_partials_kernel<T>, outputs * lanes, stream,
                              {Typed<T>(operands), Indexer<2>(axes), outputs, parts, log2_of(lanes)});
  });
}

}  // namespace strided::gemm
