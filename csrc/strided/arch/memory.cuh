// Reading global memory: prefetches, addresses, and asynchronous copies to shared memory (cp.async).
#pragma once

#include <cuda_pipeline_primitives.h>

#include "strided/arch/inline.cuh"

namespace strided::arch {

// Calls a line into the L2 cache. Every write goes through that cache, so this may come before wait_for_last_kernel().
STRIDED_INLINE void prefetch(const void* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }

// from + times * elements, in one instruction. Left to itself, the compiler redoes the whole address for every load.
template <class T>
STRIDED_INLINE const T* advance(const T* from, int elements, int times = 1) {
  const T* to = nullptr;
  asm("mad.wide.s32 %0, %1, %2, %3;" : "=l"(to) : "r"(elements), "r"(times * int{sizeof(T)}), "l"(from));
  __builtin_assume(__isGlobal(to));
  return to;
}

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
  __pipeline_memcpy_async(shared, global, sizeof(uint4));
}

// Starts filling kBytes with the first `bytes` at `global`, and zeros after them. It needs compute capability 8.0.
template <int kBytes>
STRIDED_INLINE void copy_or_zero(uint32_t shared, const void* global, int bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared), "l"(global), "n"(kBytes), "r"(bytes)
               : "memory");
}

// The same for a whole vector that passes the L1 cache by.
STRIDED_INLINE void stream_or_zero(uint32_t shared, const void* global, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared), "l"(global), "r"(bytes) : "memory");
}

// Either of those, by its size. A small copy also calls the 256 bytes around it into the L2 cache.
template <int kBytes>
STRIDED_INLINE void copy_padded(uint32_t to, const void* from, int size) {
  if constexpr (kBytes == sizeof(uint4)) {
    stream_or_zero(to, from, size);
  } else {
    asm volatile("cp.async.ca.shared.global.L2::256B [%0], [%1], %2, %3;" ::"r"(to), "l"(from), "n"(kBytes), "r"(size)
                 : "memory");
  }
}

// The same for all of the bytes or none. A size that is not a constant costs about ten more instructions.
template <int kBytes>
STRIDED_INLINE void copy_whole_if(bool wanted, uint32_t to, const void* from) {
#define STRIDED_COPY(form)                                                                                      \
  asm volatile("{.reg .pred none; setp.eq.b32 none, %3, 0; cp.async." form " [%0], [%1], %2, none;}" ::"r"(to), \
               "l"(from), "n"(kBytes), "r"(int{wanted})                                                         \
               : "memory")
  if constexpr (kBytes == sizeof(uint4)) {
    STRIDED_COPY("cg.shared.global");
  } else {
    STRIDED_COPY("ca.shared.global.L2::256B");
  }
#undef STRIDED_COPY
}

// Waits for this thread's copies. Other threads see them after a barrier.
STRIDED_INLINE void wait_for_copies() {
  __pipeline_commit();
  __pipeline_wait_prior(0);
}

}  // namespace strided::arch
