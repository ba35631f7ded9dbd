#include "ops/linalg/factor.h"

#include <ATen/ops/_linalg_check_errors.h>

#include "ops/products/product.h"

namespace torchops {

void check_matrices(const char* op, const char* name, const Tensor& a) {
  TORCH_CHECK(a.dim() >= 2, "torchops.", op, ": ", name, " ", a.sym_sizes(), " must have at least 2 dimensions");
  TORCH_CHECK(is_blas_type(a.scalar_type()) && a.element_size() > 2, "torchops.", op, ": ", name,
              " must be float32, float64, complex64 or complex128, but it is ", a.scalar_type());
}

void check_square(const char* op, const char* name, const Tensor& a) {
  check_matrices(op, name, a);
  TORCH_CHECK(same_sizes(a.sym_size(-1), a.sym_size(-2)), "torchops.", op, ": ", name, " ", a.sym_sizes(),
              " must be batches of square matrices");
}

void check_square_result(const char* op, const Tensor& out, const Tensor& out_grad) {
  check_square(op, "out", out);
  check_alike(op, "out_grad", out_grad, "out", out);
  check_sizes(op, "out_grad", out_grad, "out", out.sym_sizes());
}

void check_solution(const char* op, const Tensor& a, const Tensor& out, const Tensor& out_grad) {
  check_square(op, "a", a);
  const SizeVector sizes = solution_sizes(op, a, out.sym_sizes(), /*left=*/true);
  for (const auto& [label, t] : {std::pair("out", out), std::pair("out_grad", out_grad)}) {
    check_alike(op, label, t, "a", a);
    check_sizes(op, label, t, "the solution", sizes);
  }
}

Tensor info_for(const Tensor& a) {
  Tensor info = a.new_empty_symint(a.sym_sizes().slice(0, a.dim() - 2), at::kInt);
  return !a.is_meta() && a.numel() == 0 ? info.zero_() : info;
}

void check_info(const Tensor& info, const char* name) { at::_linalg_check_errors(info, name, info.dim() == 0); }

Tensor tangent_from_factor(const Tensor& factor, const Tensor& tangent, bool upper) {
  const Tensor half = torchops::matmul(as_lower(tangent, upper), as_lower(factor, upper).mH());
  return half + half.mH();
}

Tensor outer_sum(const Tensor& x, const Tensor& y, const Tensor& like) {
  // The gradient of a product's left factor. Only that factor's shape matters, and it is laid out by rows.
  const Tensor shape = x.new_empty({}).expand_symint(like.sym_sizes());
  return product_gradients({"outer_sum"}, shape, y, {}, x, {true, false, false})[0];
}

}  // namespace torchops
