// Hopper's barriers in shared memory (mbarrier), by address, and its other means of warp specialisation.
#pragma once

#include "strided/arch/inline.cuh"

namespace strided::arch {

// The tensor cores and TMA see what threads wrote to shared memory only after this.
STRIDED_INLINE void fence_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

STRIDED_INLINE void init_barrier(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

STRIDED_INLINE void arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

STRIDED_INLINE void wait_for_phase(uint32_t barrier, int phase) {
  asm volatile(
      "{.reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again;}" ::"r"(
          barrier),
      "r"(phase)
      : "memory");
}

STRIDED_INLINE void arrive_after_copies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

STRIDED_INLINE void arrive_expecting(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// A block starts with 128 registers a thread, and the sums alone may take as many. Each producer gives some to a
// consumer.
template <int kGiven = 56>
STRIDED_INLINE void become_producer() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(128 - kGiven));
}
template <int kGiven = 56>
STRIDED_INLINE void become_consumer() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(128 + kGiven));
}

}  // namespace strided::arch
