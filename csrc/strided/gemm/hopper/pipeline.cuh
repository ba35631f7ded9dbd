// The stages of shared memory, which the producer warps fill and the eight consumer warps empty.
#pragma once

#include "strided/gemm/hopper/view.cuh"

namespace strided::gemm::hopper {

// One thread's way round the stages. Each has two barriers: one for being full, and one for being empty.
class Pipeline {
 public:
  // The whole block calls this. `arrivals` fill a stage.
  STRIDED_INLINE Pipeline(const Memory& memory, int arrivals)
      : barriers_(shared_address(block_memory(memory.barriers))), stages_(memory.stages) {
    if (threadIdx.x < 2 * stages_) init_barrier(barriers_ + 8 * threadIdx.x, threadIdx.x % 2 == 0 ? arrivals : 8);
    fence_async();
    __syncthreads();
  }

  STRIDED_INLINE int stage() const { return stage_; }
  STRIDED_INLINE bool has_lapped() const { return laps_ != 0; }
  STRIDED_INLINE uint32_t full() const { return barriers_ + 16 * stage_; }

  STRIDED_INLINE void advance() {
    if (++stage_ == stages_) stage_ = 0, ++laps_;
  }

  STRIDED_INLINE void wait_until_empty() const { wait_for_phase(full() + 8, ~laps_ & 1); }

  // A producer thread arrives in one of three ways: now, when its copies land, or when TMA has written this many bytes.
  STRIDED_INLINE void fill() const { arrive(full()); }
  STRIDED_INLINE void fill_after_copies() const { arrive_after_copies(full()); }
  STRIDED_INLINE void fill_after_bytes(int bytes) const { arrive_expecting(full(), bytes); }

  STRIDED_INLINE void wait_until_full(bool filled_by_threads) const {
    wait_for_phase(full(), laps_ & 1);
    if (filled_by_threads) fence_async();
  }

  // Each consumer warp calls this when its products have read the stage.
  STRIDED_INLINE void release() const {
    if (lane_index() == 0) arrive(full() + 8);
  }

 private:
  uint32_t barriers_;
  int stages_, stage_ = 0, laps_ = 0;
};

}  // namespace strided::gemm::hopper
