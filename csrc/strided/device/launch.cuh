// Launching a kernel.
//
// With programmatic dependent launch, a kernel can start while the one before it on the stream still runs, which hides
// its own start. That suits only light kernels: the blocks of a heavy one gather on the multiprocessors that were
// free first.
#pragma once

#include <mutex>

#include "strided/arch/dependent_launch.cuh"
#include "strided/arch/memory.cuh"
#include "strided/device/scalar.cuh"

namespace strided {

STRIDED_INLINE int64_t global_thread() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

template <class T>
STRIDED_INLINE T* shared_memory() {
  extern __shared__ __align__(128) unsigned char bytes[];
  return reinterpret_cast<T*>(bytes);
}

// A kernel that starts early must call wait_for_last_kernel() before it touches global memory.
enum class Start : uint8_t { in_turn, early };

template <Start kStart = Start::in_turn, class Params>
void launch(void (*kernel)(Params), int64_t blocks, int threads, size_t shared_bytes, cudaStream_t stream,
            const Params& params) {
  if (blocks > INT32_MAX) throw std::length_error("torchops: the problem needs more than 2^31 blocks");
  // The limit belongs to the kernel, so another thread must not lower it before the launch.
  static std::mutex limit;
  std::unique_lock lock(limit, std::defer_lock);
  if (shared_bytes > 48 * 1024) {
    lock.lock();
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, static_cast<int>(shared_bytes)),
          "reserving shared memory");
  }
  cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{static_cast<unsigned>(blocks),
                                  static_cast<unsigned>(threads),
                                  shared_bytes,
                                  stream,
                                  &early,
                                  kStart == Start::early && compiled_code().capability >= 90 ? 1U : 0U};
  check(cudaLaunchKernelEx(&config, kernel, params), "launching a kernel");
}

constexpr int kFlatThreads = 256;

// Launches at least `threads` threads, for a kernel that works by global_thread().
template <Start kStart = Start::in_turn, class Params>
void launch_flat(void (*kernel)(Params), int64_t threads, cudaStream_t stream, const Params& params) {
  launch<kStart>(kernel, ceil_div(threads, kFlatThreads), kFlatThreads, 0, stream, params);
}

}  // namespace strided
