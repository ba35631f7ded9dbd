#include "strided/linalg/small/skeleton/host.h"

namespace strided::small {
namespace {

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

}  // namespace

void stage_on_host(const Launch& launch, int64_t begin, int64_t end, void (*compute)(const Share&)) {
  std::vector<Unit<kVectorBytes>> memory(launch.shared_bytes / kVectorBytes);
  dispatch_value(launch.dtype, [&](auto zero) {
    for (int64_t block = begin; block < end; ++block) {
      const Share share(launch, reinterpret_cast<char*>(memory.data()), static_cast<unsigned>(block), 0);
      run_block<decltype(zero)>(share, HostMachine{}, [&] { compute(share); });
    }
  });
}

}  // namespace strided::small
