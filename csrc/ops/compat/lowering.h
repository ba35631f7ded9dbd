// A copy of how torch presents a product to BLAS. Verdicts, what the switch saves, and gradients' layouts rest on it,
// so tests/switch/test_lowering.py holds it against the torch that is running.
#pragma once

#include "ops/products/contract.h"
#include "ops/switch/verdict.h"

namespace torchops {

enum class Lowering : uint8_t {
  matrices,     // there is no batch
  folds_left,   // x's batch becomes more rows
  folds_right,  // y's batch becomes more columns, and the result is transposed back
  batched       // both operands are expanded to the whole batch
};
Lowering stock_lowering(const Matrices& left, const Matrices& right);

// Whether torch's `reshape` has to copy the left and the right operand. What it then saves is the copy.
std::array<bool, 2> stock_copies(const Matrices& left, const Matrices& right);

// An operand of einsum, as the groups of axes that torch merges for bmm. Each goes from its innermost axis outwards.
struct Grouped {
  const Tensor& tensor;
  strided::Axes<1> batch, rows, columns;
  bool wants_gradient;

  bool is_copied() const;
};

// What products and their gradients would cost in the peer's hands, by the planner's estimates.
struct StockPrice {
  Cost blas, copying;       // the second's memory is that of all its copies
  bool has_vector = false;  // the forward is a matrix times a vector
  bool batched = false;
  bool large = true, aligned = true;  // of every call
  bool faulty = false;                // cuBLAS may get a call wrong
  int calls = 0;
  int64_t expanded_bytes = 0;

  // Whether a broadcast operand is given to BLAS, and differentiated, once for each item.
  bool expands() const { return expanded_bytes != 0; }
  bool copies() const { return copying.device != 0; }
  Cost total() const { return blas + copying; }

  // Both take operands that have been checked and are not empty. The addend may be undefined.
  void add_matmul(const CallSite& site, const Matrices& left, const Matrices& right, const Tensor& addend);
  void add_einsum(const CallSite& site, const Grouped& x, const Grouped& y);
};

}  // namespace torchops
