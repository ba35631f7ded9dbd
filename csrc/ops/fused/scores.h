// The scores x y that matmul_max never stores, as both of its passes see them.
#pragma once

#include "ops/support/operator.h"

namespace torchops {

// Views with an axis for each of the result's, and then: K for x; the columns and K for y; the columns for the mask.
struct Scores {
  // Checks the operands.
  Scores(const char* op, const Tensor& left, const Tensor& right, const OptionalTensor& shown);

  SizeVector sizes;  // of the result
  Tensor x, y, mask;

  int64_t rank() const { return static_cast<int64_t>(sizes.size()); }
  c10::SymInt columns() const { return y.sym_size(-2); }

  // Checks that t has this type and broadcasts to the scores, and gives it their rank.
  Tensor broadcast(const char* op, const char* name, const Tensor& t, at::ScalarType type) const;

  // The mask at one column of each row. `places` has the result's shape.
  Tensor mask_at(const Tensor& places) const;

  // The result's axes that both operands move along, those that only x does, and those that only y does.
  std::array<at::DimVector, 3> groups() const;
};

// torchops::matmul_max and torchops::matmul_max_grad, through the dispatcher.
std::tuple<Tensor, Tensor> matmul_max(const Tensor& x, const Tensor& y, const OptionalTensor& mask);
std::tuple<Tensor, Tensor> matmul_max_grad(const Tensor& x, const Tensor& y, const Tensor& indices, const Tensor& g,
                                           std::array<bool, 2> wanted, const OptionalTensor& mask);

}  // namespace torchops
