// The gemv route, for matrices times vectors and for outer products, whose aligned lines it moves 16 bytes at a time.
#pragma once

#include "strided/core/runs.h"
#include "strided/gemm/routes.h"

namespace strided::gemm::gemv {

// Threads in a block, the most axes in a result, and the most results, or vectors of them, that a thread takes.
constexpr int kThreads = 256, kRank = 4, kRun = 4;

// Named for the BLAS routine that a thread repeats.
enum class Form : uint8_t {
  dot,   // A and B are contiguous along the sum
  axpy,  // A and C are contiguous along the first axis of the result, and B does not move along it
};

// Threads lie along `order`, whose first axis counts vectors in the axpy form. Each takes up to `per_thread` of those
// along one axis. `lanes` threads share a sum, with those of `adjacent` results interleaved.
struct Plan : gemm::Plan {
  Form form = Form::dot;
  Axes<3> order;
  size_t along = 0;
  int per_thread = 1, lanes = 1, adjacent = 1;

  Runs<3> runs() const { return {order, along, per_thread, Spacing::interleaved}; }
};

void run(const Plan& plan, const Operands& operands, Stream stream);

}  // namespace strided::gemm::gemv
