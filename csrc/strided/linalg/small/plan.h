// A batch of small matrices, and a routine to run on each.
#pragma once

#include <functional>

#include "strided/core/layout.h"
#include "strided/linalg/small/routine.h"

namespace strided::small {

// An input that is not given reads as zeros, and an output that is not given is not written.
struct Layout {
  bool given = false;
  bool conj = false;  // it is conjugated as it is read or written
  int64_t row_stride = 0, column_stride = 0;
};

struct Problem {
  const Routine* routine = nullptr;
  Dtype dtype = Dtype::f32;
  int64_t m = 1, n = 1, k = 1, sides = 1;
  int options = 0;  // the routine's own flags
  std::array<Layout, kMaxOperands> layouts{};
  Axes<kMaxOperands> batch;

  int64_t order() const { return std::max({m, n, k}); }
  int64_t extent(Extent e) const { return std::array<int64_t, 5>{1, m, n, k, sides}[static_cast<int>(e)]; }
};

struct Buffers {
  std::array<void*, kMaxOperands> data{};
  // On the CPU, calls work(begin, end) on ranges that cover [0, count), on any threads. `grain` is worth a thread.
  void (*parallel_for)(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& work) = nullptr;
};

struct Plan;
using Route = strided::Route<Problem, Plan, Buffers>;
using Request = Route::Asked;

struct Plan : Choice<Route> {
  Problem core;          // a block's matrices are consecutive along the first axis of its batch
  int thread_order = 0;  // the order that a thread's registers hold, or 0 if the matrices stay in shared memory
  int lanes = 1;         // threads to a matrix
  int threads = 1;       // in a block
  int items = 1;         // matrices in a block
  int64_t piece = 1;     // right-hand sides that go with a matrix. Further ones read the matrix again
};

// `vendor` has no kernel: the caller goes to a library.
// clang-format off
#define STRIDED_SMALL_ROUTES(ROUTE) \
  ROUTE(thread)                     \
  ROUTE(subwarp)                    \
  ROUTE(block)                      \
  ROUTE(loops)                      \
  ROUTE(vendor)
// clang-format on

STRIDED_SMALL_ROUTES(STRIDED_DECLARE_ROUTE)

const std::vector<const Route*>& routes();

// A kernel that forms a matrix's gradient needs all of its right-hand sides. More are better shared among blocks.
constexpr int64_t kMostFusedColumns = 128;

struct BatchShape {
  int64_t matrices, m, n, sides = 1;
};

// Whether a route other than `vendor` takes such a batch, with every operand given.
bool has_kernel(const Routine& routine, Dtype dtype, const BatchShape& shape, const Target& target);

}  // namespace strided::small
