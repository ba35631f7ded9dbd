// Runs a routine on the CPU, as blocks of one thread. A routine's .cpp file includes this, and instantiates routine_of.
#pragma once

#include <iterator>

#include "strided/linalg/small/skeleton/staging.h"
#include "strided/linalg/small/skeleton/tiers.h"

namespace strided::small {

// In skeleton/kernel.cuh.
template <class R>
void enqueue(const Launch& launch, Stream stream);

// Stages each block, and calls `compute` on it. The routines share this code.
void stage_on_host(const Launch& launch, int64_t begin, int64_t end, void (*compute)(const Share&));

template <class R, class T, int kOrder>
void compute_items(const Share& share) {
  for (int item = 0; item < share.items; ++item) {
    Tier<R, T, kOrder, Solo> team({}, share.launch, share.shared, item);
    R::run(team);
  }
}

// The larger tiers run here only when they are forced to, as in a test, so little time is spent optimising them.
template <class R, class T>
[[gnu::cold, gnu::flatten]] void compute_in_tiles(const Share& share) {
  compute_items<R, T, 0>(share);
}

template <class R>
void run_on_host(const Launch& launch, int64_t begin, int64_t end) {
  dispatch_value(launch.dtype, [&](auto zero) {
    using T = decltype(zero);
    auto* compute = compute_in_tiles<R, T>;
    if constexpr (!kIsComplex<T> && R::kTraits.thread_bytes != 0) {
      static_assert(kHostThreadOrder == 4);
      compute = std::array{compute, compute, compute_items<R, T, 2>, compute_items<R, T, 3>, compute_items<R, T, 4>}.at(
          launch.thread_order);
    }
    stage_on_host(launch, begin, end, compute);
  });
}

template <class R>
const Routine& routine_of() {
  static_assert(std::size(R::kOperands) <= kMaxOperands);
  static const Routine routine{R::kTraits, R::kOperands, static_cast<int>(std::size(R::kOperands)), run_on_host<R>,
                               STRIDED_KERNEL(enqueue<R>)};
  return routine;
}

}  // namespace strided::small
