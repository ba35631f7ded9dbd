// Scales sums that were kept in fp32, and rounds them.
#include "strided/copy/copy.h"
#include "strided/device/launch.cuh"

namespace strided {
namespace {

constexpr int kEach = 8;

template <class T>
struct Params {
  const float *factor, *source;
  T* destination;
  int64_t elements;
};

template <class T>
__global__ void __launch_bounds__(kFlatThreads) round_kernel(const __grid_constant__ Params<T> p) {
  begin_early_kernel();
  const int64_t first = global_thread() * kEach;
  const float factor = *p.factor;
  if (first + kEach > p.elements) {
    for (int64_t i = first; i < p.elements; ++i) p.destination[i] = narrow<T>(factor * p.source[i]);
    return;
  }
  float sums[kEach];
  load_vectors(sums, p.source + first);
  T values[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) values[i] = narrow<T>(factor * sums[i]);
  store_vectors(p.destination + first, values);
}

}  // namespace

void round_scaled(int64_t elements, Dtype dtype, const float* factor, const float* source, void* destination,
                  cudaStream_t stream) {
  const auto start = [&](auto* to) {
    using T = std::remove_pointer_t<decltype(to)>;
    launch_flat<Start::early>(round_kernel<T>, ceil_div(elements, kEach), stream, {factor, source, to, elements});
  };
  dtype == Dtype::f16 ? start(static_cast<__half*>(destination)) : start(static_cast<__nv_bfloat16*>(destination));
}

}  // namespace strided
