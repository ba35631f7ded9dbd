// The checks and the kernel that the four products share.
#include <ATen/ops/empty.h>
#include <ATen/ops/matmul.h>

#include "ops/products/product.h"

namespace torchops {

SizeVector product_sizes(const Form& form, const Tensor& x, const Tensor& y, const OptionalTensor& addend) {
  const Sizes xs = x.sym_sizes();
  const Sizes ys = y.sym_sizes();
  const auto operands = [&] {
    return c10::str("torchops.", form.op, ": x ", xs, form.transpose_x ? " (transposed)" : "", " and ", form.y_name,
                    " ", ys, form.transpose_y ? " (transposed)" : "");
  };
  TORCH_CHECK(x.dim() >= 1 && y.dim() >= 1, operands(), " must both be at least 1D");
  check_alike(form.op, "x", x, form.y_name, y);
  const Matrices left = left_of(x, "x", form.transpose_x);
  const Matrices right = right_of(y, "y", form.transpose_y);
  TORCH_CHECK(same_sizes(xs[left.column_dim], ys[right.row_dim]), operands(), " cannot be multiplied: the inner sizes ",
              xs[left.column_dim], " and ", ys[right.row_dim], " differ");
  auto sizes = broadcast_sizes(xs.slice(0, left.batch_rank()), ys.slice(0, right.batch_rank()));
  TORCH_CHECK(sizes, operands(), " have batch axes that do not broadcast");
  if (x.dim() > 1) sizes->push_back(xs[left.row_dim]);
  if (y.dim() > 1) sizes->push_back(ys[right.column_dim]);

  if (addend) {
    check_alike(form.op, form.addend_name, *addend, "x", x);
    const auto common = broadcast_sizes(*sizes, addend->sym_sizes());
    TORCH_CHECK(common && same_sizes(*common, *sizes), "torchops.", form.op, ": ", form.addend_name, " ",
                addend->sym_sizes(), " does not broadcast to the result ", Sizes(*sizes));
  }
  const bool real_scalars = to_complex(form.alpha).imag() == 0 && to_complex(form.beta).imag() == 0;
  TORCH_CHECK(real_scalars || x.is_complex(), "torchops.", form.op, ": alpha and beta must be real for ",
              x.scalar_type(), " operands");
  return *std::move(sizes);
}

Tensor product_kernel(const Form& form, const Tensor& x, const Tensor& y, const OptionalTensor& addend) {
  const SizeVector sizes = product_sizes(form, x, y, addend);
  if (!is_blas_type(x.scalar_type())) {
    // Torch multiplies integers on the CPU and refuses them on a GPU; either way the answer is its own.
    const Tensor out = at::matmul(transposed_if(form.transpose_x, x), transposed_if(form.transpose_y, y));
    return addend ? out.mul_(form.alpha.toLong()).add_(*addend, form.beta.toLong()) : out;
  }
  Tensor out = at::empty_symint(sizes, x.options());
  Scaling scaling{to_complex(form.alpha), 0, {}};
  if (addend) scaling = {scaling.alpha, to_complex(form.beta), *addend};
  contract(left_of(x, "x", form.transpose_x), right_of(y, form.y_name, form.transpose_y),
           result_of(out, "out", x.dim(), y.dim()), scaling);
  return out;
}

}  // namespace torchops
