// What every route's plan for a Product has. Planning is a pure function and needs no GPU.
#pragma once

#include "strided/core/route.h"
#include "strided/gemm/operands.h"
#include "strided/gemm/product.h"

namespace strided::gemm {

// Any product may take as scratch this share of its operands and result, and never less than the floor, below which
// torch's allocator serves memory from a shared pool.
constexpr int64_t kScratchDivisor = 4, kScratchFloorBytes = int64_t{1} << 20;

// A sum is split into no more parts than fit in this much scratch, so that they stay in the cache and a shared
// operand's gradient is never expanded.
constexpr int64_t kPartialBytes = int64_t{16} << 20;

// An operand moved between its own layout (stride 0 of each axis) and scratch (stride 1).
struct Packing {
  // Rows or columns of scratch that the product reads but the operand does not have. They are zeroed.
  struct Margin {
    Axes<1> axes;
    int64_t offset;
    bool operator==(const Margin& other) const { return axes == other.axes && offset == other.offset; }
  };

  Axes<2> axes;
  int64_t elements = 0;  // of scratch, padding included
  std::vector<Margin> margins;

  bool operator==(const Packing& other) const { return axes == other.axes && margins == other.margins; }
};

// The two gradients of a matmul read the same incoming gradient, so one packed copy can serve both.
struct Sharing {
  int operand = -1;             // which operand another product reads too
  std::optional<Packing> done;  // its copy, if that product ran first and made one
  bool first = true;
};

// Its axes are collapsed, and it has at least one result and one term.
struct Problem : Product {
  Sharing sharing;
};

struct Plan;
using Route = strided::Route<Problem, Plan, Operands>;
using Request = Route::Asked;
using Names = std::array<const char*, 3>;

struct Plan : Choice<Route> {
  // By the caller's operand. A and B are packed before the product, and C is unpacked after it.
  std::array<std::optional<Packing>, 3> packed;

  // Split-K: if not 0, C's scratch is this many partial sums in the accumulator type, which the finisher adds in order.
  int64_t partials = 0;

  // What the route computes, over the scratch of packed operands. Its addend is a row only if the epilogue takes one.
  Product core;
  bool transposed = false;  // the core's A is the caller's B

  // Of what the core writes.
  Dtype result_type() const { return partials != 0 || core.wide_result ? accumulator(core.dtype) : core.dtype; }

  // Of an operand's copy, or for C of the partial sums if there are any.
  int64_t scratch_bytes(int operand) const {
    if (!packed.at(operand)) return 0;
    const int64_t copies = operand == C ? std::max<int64_t>(partials, 1) : 1;
    return copies * packed.at(operand)->elements * size_of(operand == C ? result_type() : core.dtype);
  }
  int64_t scratch_bytes() const { return scratch_bytes(A) + scratch_bytes(B) + scratch_bytes(C); }

  // Adds what the route has to say of its own configuration.
  virtual void remark(Summary& /*summary*/, const Names& /*names*/) const {}
};

}  // namespace strided::gemm
