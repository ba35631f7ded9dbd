// Hopper's Tensor Memory Accelerator (TMA), which copies between global and shared memory asynchronously.
#pragma once

#include "strided/arch/inline.cuh"

namespace strided::arch {

// Loads the box at these coordinates of a tensor map with three axes, and counts its bytes at a barrier.
STRIDED_INLINE void load_box(uint32_t to, const void* map, int x, int y, int z, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];" ::
          "r"(to),
      "l"(map), "r"(x), "r"(y), "r"(z), "r"(barrier)
      : "memory");
}

// The same for a map with four axes.
STRIDED_INLINE void load_box(uint32_t to, const void* map, int x, int y, int z, int w, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], "
      "[%6];" ::"r"(to),
      "l"(map), "r"(x), "r"(y), "r"(z), "r"(w), "r"(barrier)
      : "memory");
}

// Starts writing whole vectors.
STRIDED_INLINE void store_bulk(void* to, uint32_t from, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2; cp.async.bulk.commit_group;" ::"l"(to),
               "r"(from), "r"(bytes)
               : "memory");
}

// Returns when this thread's stores have read their shared memory.
STRIDED_INLINE void wait_for_bulk_reads() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

}  // namespace strided::arch
