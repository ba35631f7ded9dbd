// matmul, bmm, addmm, baddbmm and linear are one function: alpha * op(x) op(y) + beta * addend.
#pragma once

#include "ops/products/contract.h"
#include "ops/support/operator.h"

namespace torchops {

// What sets one of those operators apart, besides its tensors.
struct Form {
  const char* op;
  bool transpose_x = false, transpose_y = false;
  at::Scalar beta = 1, alpha = 1;
  const char* y_name = "y";
  const char* addend_name = "input";
  bool stands_in = false;  // for torch's own operator, under the override
};

// Checks the operands' sizes and returns the result's.
SizeVector product_sizes(const Form& form, Sizes x, Sizes y);

// Checks the operands and returns the result's sizes.
SizeVector product_sizes(const Form& form, const Tensor& x, const Tensor& y, const OptionalTensor& addend);

Tensor product_kernel(const Form& form, const Tensor& x, const Tensor& y, const OptionalTensor& addend = {});

// The same into a dense tensor, which may be the addend. The operands have been checked, and have a BLAS type.
void write_product(const Form& form, const Tensor& x, const Tensor& y, const OptionalTensor& addend, const Tensor& out);

// `forward` is the operator's own call below autograd, so that a trace shows the operator that was used.
Tensor record_product(const Form& form, const Tensor& x, const Tensor& y, const OptionalTensor& addend,
                      c10::function_ref<Tensor()> forward);

// What a product saved. Torch copies some operands on their way to BLAS, and a program may rely on that without
// knowing, so the error for one that has been written to names the cure.
variable_list saved_operands(AutogradContext* ctx);

// How torch's matmul presents a product to BLAS.
enum class Lowering : uint8_t {
  matrices,     // there is no batch
  folds_left,   // x's batch becomes more rows
  folds_right,  // y's batch becomes more columns, and the result is transposed back
  batched       // both operands are expanded to the whole batch
};
Lowering stock_lowering(const Matrices& left, const Matrices& right);

// The gradients of x, y and the addend that `mask` asks for, after checking every argument.
std::array<Tensor, 3> product_gradients(const Form& form, const Tensor& x, const Tensor& y,
                                        const OptionalTensor& addend, const Tensor& out_grad, std::array<bool, 3> mask);

// torchops::matmul, through the dispatcher.
Tensor matmul(const Tensor& x, const Tensor& y, bool transpose_x = false, bool transpose_y = false);

// A flag on a vector is ignored.
inline Tensor transposed_if(bool yes, const Tensor& t) { return yes && t.dim() > 1 ? t.mT() : t; }

// The operands and the result as matrices. A vector is a row on the left and a column on the right.
inline Matrices left_of(const Tensor& x, const char* name, bool transpose) {
  return Matrices::of(x, name).transposed(transpose && x.dim() > 1);
}
inline Matrices right_of(const Tensor& y, const char* name, bool transpose) {
  return Matrices::of(y, name).transposed(transpose || y.dim() == 1);
}
inline Matrices result_of(const Tensor& out, const char* name, size_t x_rank, size_t y_rank) {
  const int64_t column = y_rank > 1 ? out.dim() - 1 : Matrices::kAbsent;
  const int64_t row = x_rank > 1 ? out.dim() - (y_rank > 1 ? 2 : 1) : Matrices::kAbsent;
  return {out, name, row, column};
}

inline Backward backward_of(const Tensor& g, const Tensor& x, const Tensor& y, const Tensor& dx, const Tensor& dy,
                            bool tx, bool ty) {
  return {result_of(g, "out_grad", x.dim(), y.dim()), left_of(x, "x", tx), right_of(y, "y", ty), left_of(dx, "dx", tx),
          right_of(dy, "dy", ty)};
}

}  // namespace torchops
