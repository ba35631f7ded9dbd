// matmul, bmm, addmm, baddbmm and linear are one function: alpha * op(x) op(y) + beta * addend.
#pragma once

#include "ops/compat/lowering.h"
#include "ops/products/contract.h"
#include "ops/support/operator.h"

namespace torchops {

// What sets one of those operators apart, besides its tensors.
struct ProductOptions {
  const char* op;
  bool transpose_x = false, transpose_y = false;
  at::Scalar beta = 1, alpha = 1;
  const char* y_name = "y";
  const char* addend_name = "input";
  bool is_blas_call = false;                // torch hands its operands to BLAS as they are
  bool stands_in = false;                   // for torch's own operator, under the switch
  bool copied_x = false, copied_y = false;  // it is a snapshot, which no program can reach
};

// Checks the operands' sizes and returns the result's.
SizeVector product_sizes(const ProductOptions& options, Sizes x, Sizes y);

// Checks the operands and returns the result's sizes.
SizeVector product_sizes(const ProductOptions& options, const Tensor& x, const Tensor& y, const OptionalTensor& addend);

Tensor product_kernel(const ProductOptions& options, const Tensor& x, const Tensor& y,
                      const OptionalTensor& addend = {});

// The same into a dense tensor, which may be the addend. The operands have been checked, and have a BLAS type.
void write_product(const ProductOptions& options, const Tensor& x, const Tensor& y, const OptionalTensor& addend,
                   const Tensor& out);

// `forward` is the operator's own call below autograd, so that a trace shows the operator that was used.
Tensor record_product(const ProductOptions& options, const Tensor& x, const Tensor& y, const OptionalTensor& addend,
                      c10::function_ref<Tensor()> forward);

// The gradients of x, y and the addend that `mask` asks for, after checking every argument.
std::array<Tensor, 3> product_gradients(const ProductOptions& options, const Tensor& x, const Tensor& y,
                                        const OptionalTensor& addend, const Tensor& out_grad, std::array<bool, 3> mask);

// The switch's verdict on a product with the gradients that are being recorded, and what it then runs.
Verdict product_verdict(CallSite& site, ProductOptions options, const Tensor& x, const Tensor& y,
                        const OptionalTensor& addend = {});
Tensor substitute_product(const CallSite& site, ProductOptions options, const Tensor& x, const Tensor& y,
                          const OptionalTensor& addend = {});

// The verdict on a GPU, for a call of which the peer makes these products. `ours` issues our steps on meta tensors,
// and `bytes` is the size of the operands and the result.
Verdict weigh_products(const CallSite& site, const StockPrice& stock, const Tensor& operand, int64_t bytes,
                       c10::function_ref<void()> ours);

// torchops::matmul and torchops::linear, through the dispatcher.
Tensor linear(const Tensor& x, const Tensor& weight, const OptionalTensor& bias);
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
