// The stages of shared memory, which the loading warps fill and the eight multiplying ones empty.
#pragma once

#include "strided/gemm/hopper/view.cuh"

namespace strided::gemm::hopper {

// One thread's way round the stages. Each has two barriers: one for being full, and one for being empty.
class Ring {
 public:
  // The whole block calls this. `arrivals` fill a stage.
  STRIDED_INLINE Ring(const Memory& memory, int arrivals)
      : barriers_(shared_address(block_memory(memory.barriers))), stages_(memory.stages) {
    if (threadIdx.x < 2 * stages_) {
      asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barriers_ + 8 * threadIdx.x),
                   "r"(threadIdx.x % 2 == 0 ? arrivals : 8)
                   : "memory");
    }
    fence_async();
    __syncthreads();
  }

  STRIDED_INLINE int stage() const { return stage_; }
  STRIDED_INLINE bool has_lapped() const { return laps_ != 0; }
  STRIDED_INLINE uint32_t full() const { return barriers_ + 16 * stage_; }

  STRIDED_INLINE void advance() {
    if (++stage_ == stages_) stage_ = 0, ++laps_;
  }

  STRIDED_INLINE void wait_until_empty() const { wait(full() + 8, ~laps_ & 1); }

  // A loading thread arrives in one of three ways: now, when its copies land, or when this many bytes of boxes do.
  STRIDED_INLINE void fill() const { arrive(full()); }
  STRIDED_INLINE void fill_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(full()) : "memory");
  }
  STRIDED_INLINE void fill_after_bytes(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(full()), "r"(bytes) : "memory");
  }

  STRIDED_INLINE void wait_until_full(bool filled_by_threads) const {
    wait(full(), laps_ & 1);
    if (filled_by_threads) fence_async();
  }

  // Each multiplying warp calls this when its products have read the stage.
  STRIDED_INLINE void release() const {
    if (lane_index() == 0) arrive(full() + 8);
  }

 private:
  static STRIDED_INLINE void arrive(uint32_t barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
  }

  static STRIDED_INLINE void wait(uint32_t barrier, int phase) {
    asm volatile(
        "{.reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again;}" ::"r"(
            barrier),
        "r"(phase)
        : "memory");
  }

  uint32_t barriers_;
  int stages_, stage_ = 0, laps_ = 0;
};

// A block starts with 128 registers a thread, and the sums alone may take as many.
STRIDED_INLINE void become_loader() { asm volatile("setmaxnreg.dec.sync.aligned.u32 72;"); }
STRIDED_INLINE void become_multiplier() { asm volatile("setmaxnreg.inc.sync.aligned.u32 184;"); }

}  // namespace strided::gemm::hopper
