// Runs a routine on the GPU. A routine's .cu file includes this, and instantiates `enqueue`.
#pragma once

#include "strided/device/launch.cuh"
#include "strided/linalg/small/skeleton/staging.h"
#include "strided/linalg/small/skeleton/tiers.h"

namespace strided::small {

struct DeviceMachine {
  template <class U>
  STRIDED_INLINE void fetch(U* near, const U* far) const {
    using Word = std::conditional_t<sizeof(U) == sizeof(uint4), uint4, U>;
    copy_async(reinterpret_cast<Word*>(near), reinterpret_cast<const Word*>(far));
  }

  template <class U>
  STRIDED_INLINE void store(const U* near, U* far) const {
    using Word = std::conditional_t<sizeof(U) == 16, uint4, std::conditional_t<sizeof(U) == 8, uint2, unsigned>>;
    __builtin_assume(__isGlobal(far));
    *reinterpret_cast<Word*>(far) = *reinterpret_cast<const Word*>(near);
  }

  STRIDED_INLINE void finish_fetches() const { wait_for_copies(); }
  STRIDED_INLINE void barrier() const { __syncthreads(); }
};

// Adjacent lanes of a warp, or a whole block. One kernel serves both, since they differ only in these calls.
struct Lanes {
  int rank, size;
  int turn = 0;  // the half of the exchange area that the next reduction uses, while the last may still be being read

  STRIDED_INLINE void sync() const { size > 32 ? __syncthreads() : __syncwarp(); }
  STRIDED_INLINE void sync_lanes() const { __syncwarp(); }
  STRIDED_INLINE bool any(bool flag) const { return size > 32 ? __syncthreads_or(flag) : __any_sync(kWholeWarp, flag); }

  template <class V, class Op>
  static STRIDED_INLINE V butterfly(V value, Op op, int lanes) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      if (distance >= lanes) break;
      value = op(value, shuffle_xor(value, distance));
    }
    return value;
  }

  template <class V, class Op>
  STRIDED_INLINE V reduce(V value, Op op) {
    static_assert(2 * sizeof(V) * (kMaxTeamThreads / 32) <= kExchangeBytes);
    value = reduce_lanes(value, op, min(size, 32));
    if (size <= 32) {
      __syncwarp();
      return value;
    }
    V* exchange = reinterpret_cast<V*>(shared_memory<char>() + turn);
    turn ^= kExchangeBytes / 2;
    if (rank % 32 == 0) exchange[rank / 32] = value;
    __syncthreads();
    return butterfly(exchange[rank & (size / 32 - 1)], op, size / 32);
  }

  template <class V>
  STRIDED_INLINE V broadcast(V value, int lane, int lanes) const {
    return shuffle(value, lane, lanes);
  }

  template <class V, class Op>
  STRIDED_INLINE V reduce_lanes(V value, Op op, int lanes) const {
    return butterfly(value, op, lanes);
  }

#if __CUDA_ARCH__ >= 800
  // The search for a pivot is the longest chain in LU, and a whole warp has an instruction for it.
  template <class Bits>
  STRIDED_INLINE Candidate<Bits> reduce_lanes(Candidate<Bits> own, Best op, int lanes) const {
    if (lanes < 32) return butterfly(own, op, lanes);
    Bits largest = 0;
#pragma unroll
    for (int shift = 8 * sizeof(Bits) - 32; shift >= 0; shift -= 32) {
      const bool leads = own.magnitude >> shift >> 16 >> 16 == largest >> shift >> 16 >> 16;
      largest |= Bits{__reduce_max_sync(kWholeWarp, leads ? static_cast<unsigned>(own.magnitude >> shift) : 0)}
                 << shift;
    }
    return {largest, __reduce_min_sync(kWholeWarp, own.magnitude == largest ? own.index : INT32_MAX)};
  }
#endif
};

template <class R, class T, int kOrder>
__global__ void __launch_bounds__(kMaxSoloThreads) thread_kernel(const __grid_constant__ Launch launch) {
  const Share share(launch, shared_memory<char>(), blockIdx.x, threadIdx.x);
  run_block<T>(share, DeviceMachine{}, [&] {
#pragma unroll 1
    for (int item = threadIdx.x; item < share.items; item += blockDim.x) {
      Tier<R, T, kOrder, Solo> team({}, launch, share.shared, item);
      R::run(team);
    }
  });
}

template <class R, class T>
__global__ void __launch_bounds__(kMaxTeamThreads, 1) team_kernel(const __grid_constant__ Launch launch) {
  const Share share(launch, shared_memory<char>(), blockIdx.x, threadIdx.x);
  const Lanes lanes{static_cast<int>(threadIdx.x) & (launch.lanes - 1), launch.lanes};
  run_block<T>(share, DeviceMachine{}, [&] {
    Tier<R, T, 0, Lanes> team(lanes, launch, share.shared, threadIdx.x >> (__ffs(launch.lanes) - 1));
    R::run(team);
  });
}

template <class R, class T, int kIndex = 0>
auto kernel_for(int thread_order) {
  constexpr int kOrder = thread_orders(kIsComplex<T>)[kIndex];
  if constexpr (has_thread_tier(R::kTraits, kOrder, sizeof(T))) {
    return thread_order == kOrder ? thread_kernel<R, T, kOrder> : kernel_for<R, T, kIndex + 1>(thread_order);
  } else {
    return team_kernel<R, T>;
  }
}

template <class R>
void enqueue(const Launch& p, Stream stream) {
  dispatch_value(p.dtype, [&](auto zero) {
    launch(kernel_for<R, decltype(zero)>(p.thread_order), p.blocks, p.threads, p.shared_bytes, stream, p);
  });
}

}  // namespace strided::small
