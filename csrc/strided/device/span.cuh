// Asynchronous copies from global to shared memory.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "strided/device/scalar.cuh"

namespace strided {

// T has 4, 8 or 16 bytes. Before compute capability 8.0 this is an ordinary copy. It goes through the L1 cache, since
// values that every block reads would otherwise all be asked of one slice of the L2 cache.
template <class T>
STRIDED_INLINE void copy_async(T* shared, const T* global) {
#if __CUDA_ARCH__ >= 800
  const auto to = static_cast<uint32_t>(__cvta_generic_to_shared(shared));
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(to), "l"(global), "n"(sizeof(T)) : "memory");
#else
  *shared = *global;
#endif
}

// A whole vector of a stream passes that cache by.
STRIDED_INLINE void copy_async(uint4* shared, const uint4* global) {
  __pipeline_memcpy_async(shared, global, kVectorBytes);
}

// Starts filling kBytes with the first `bytes` at `global`, and zeros after them. It needs compute capability 8.0.
template <int kBytes>
STRIDED_INLINE void copy_or_zero(uint32_t shared, const void* global, int bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared), "l"(global), "n"(kBytes), "r"(bytes)
               : "memory");
}

// Waits for this thread's copies. Other threads see them after a barrier.
STRIDED_INLINE void wait_for_copies() {
  __pipeline_commit();
  __pipeline_wait_prior(0);
}

// Elements past a 16-byte boundary.
template <class T>
STRIDED_INLINE int skew_of(const T* at) {
  return reinterpret_cast<uintptr_t>(at) % kVectorBytes / sizeof(T);
}

// The whole block copies a span that may start anywhere, in 16-byte pieces, and waits for it. `shared` needs one
// vector to spare, because the copy keeps the span's misalignment. Returns where the span starts.
template <class T>
STRIDED_INLINE T* stage_span(T* shared, const T* global, int elements) {
  constexpr int V = kPerVector<T>;
  const int skew = skew_of(global);
  T* start = shared + skew;
  for (int i = threadIdx.x * V - skew; i < elements; i += blockDim.x * V) {
    if (i >= 0 && i + V <= elements) {
      __pipeline_memcpy_async(start + i, global + i, kVectorBytes);
    } else {
      for (int j = max(i, 0); j < min(i + V, elements); ++j) start[j] = global[j];
    }
  }
  wait_for_copies();
  __syncthreads();
  return start;
}

}  // namespace strided
