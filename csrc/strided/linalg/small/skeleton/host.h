// Runs a routine on the CPU, as blocks of one thread. A routine's .cpp file includes this, and instantiates routine_of.
#pragma once

#include <iterator>

#include "strided/linalg/small/skeleton/staging.h"
#include "strided/linalg/small/skeleton/tiers.h"

namespace strided::small {

// In skeleton/kernel.cuh.
template <class R>
void enqueue(const Launch& launch, Stream stream);

struct HostMachine {
  template <class U>
  void fetch(U* near, const U* far) const {
    // A complex tensor may be aligned only as its parts are.
    memcpy(near, static_cast<const void*>(far), sizeof(U));
  }

  template <class U>
  void store(const U* near, U* far) const {
    memcpy(static_cast<void*>(far), near, sizeof(U));
  }

  // The same bytes are moved as units and used as numbers, so the compiler must not reorder across these.
  void barrier() const { asm volatile("" ::: "memory"); }
  void finish_fetches() const { barrier(); }
};

template <class R, class T, int kOrder>
void run_blocks(const Launch& launch, int64_t begin, int64_t end) {
  std::vector<Unit<kVectorBytes>> memory(launch.shared_bytes / kVectorBytes);
  for (int64_t block = begin; block < end; ++block) {
    const Share share(launch, reinterpret_cast<char*>(memory.data()), static_cast<unsigned>(block), 0);
    run_block<T>(share, HostMachine{}, [&] {
      for (int item = 0; item < share.items; ++item) {
        Tier<R, T, kOrder, Solo> team({}, launch, share.shared, item);
        R::run(team);
      }
    });
  }
}

template <class R>
void run_on_host(const Launch& launch, int64_t begin, int64_t end) {
  dispatch_value(launch.dtype, [&](auto zero) {
    using T = decltype(zero);
    if constexpr (has_thread_tier(R::kTraits, kHostThreadOrder, sizeof(T))) {
      if (launch.thread_order != 0) return run_blocks<R, T, kHostThreadOrder>(launch, begin, end);
    }
    run_blocks<R, T, 0>(launch, begin, end);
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
