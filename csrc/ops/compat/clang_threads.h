// Runs at::parallel_for on torch's own threads, in a build with clang. The build includes it ahead of every unit.
//
// Torch runs on GCC's OpenMP, and clang's -fopenmp would bring LLVM's beside it. That one does not hear of
// torch.set_num_threads, so at::parallel_reduce would have more threads than places for their results.
#pragma once

#include <torch/csrc/stable/c/shim.h>

#include <atomic>
#include <cstdint>
#include <exception>
#include <stdexcept>

// Without this, ATen's headers run every loop on one thread.
#define INTRA_OP_PARALLEL

namespace at::internal {

template <class F>
void invoke_parallel(int64_t begin, int64_t end, int64_t grain_size, const F& f) {
  struct Loop {
    const F& body;
    std::atomic<bool> failed{false};
    std::exception_ptr error{};
  } loop{f};
  // An exception cannot cross torch's C interface, so the first is carried round it.
  const ParallelFunc run_range = [](int64_t first, int64_t last, void* context) {
    Loop& loop = *static_cast<Loop*>(context);
    try {
      loop.body(first, last);
    } catch (...) {
      if (!loop.failed.exchange(true)) loop.error = std::current_exception();
    }
  };
  if (torch_parallel_for(begin, end, grain_size, run_range, &loop) != AOTI_TORCH_SUCCESS)
    throw std::runtime_error("torchops: torch could not run a parallel loop");
  if (loop.error) std::rethrow_exception(loop.error);
}

}  // namespace at::internal
