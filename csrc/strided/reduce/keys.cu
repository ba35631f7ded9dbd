#include "strided/device/index.cuh"
#include "strided/reduce/kernels.h"
#include "strided/reduce/keys.h"

namespace strided::reduce {
namespace {

constexpr int kPerThread = 8;

template <class Key>
struct Params {
  const Key* from;
  Key* to;
  int64_t elements;
  int nan_sign;
};

template <class Key>
__global__ void flip_keys_kernel(const Params<Key> p) {
  const int64_t start = int64_t{blockIdx.x} * kPerThread * kFlatThreads + threadIdx.x;
  Key keys[kPerThread];
#pragma unroll
  for (int u = 0; u < kPerThread; ++u) keys[u] = p.from[min(start + u * kFlatThreads, p.elements - 1)];
#pragma unroll
  for (int u = 0; u < kPerThread; ++u) {
    if (start + u * kFlatThreads < p.elements) p.to[start + u * kFlatThreads] = flip_key(keys[u], p.nan_sign);
  }
}

}  // namespace

template <class Key>
void flip_keys(const Key* from, Key* to, int64_t elements, int nan_sign, cudaStream_t stream) {
  launch_flat(flip_keys_kernel<Key>, ceil_div(elements, kPerThread), stream, {from, to, elements, nan_sign});
}

template void flip_keys(const int32_t*, int32_t*, int64_t, int, cudaStream_t);
template void flip_keys(const int64_t*, int64_t*, int64_t, int, cudaStream_t);

}  // namespace strided::reduce
