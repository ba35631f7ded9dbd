// The checks and the kernel that the products share.
#include <ATen/ops/empty.h>
#include <ATen/ops/matmul.h>

#include "ops/products/product.h"

namespace torchops {

SizeVector product_sizes(const ProductOptions& options, Sizes xs, Sizes ys) {
  const auto operands = [&] {
    return c10::str("torchops.", options.op, ": x ", xs, options.transpose_x ? " (transposed)" : "", " and ",
                    options.y_name, " ", ys, options.transpose_y ? " (transposed)" : "");
  };
  TORCH_CHECK(!xs.empty() && !ys.empty(), operands(), " must both be at least 1D");
  const auto from_end = [](Sizes sizes, bool second) {
    return sizes[sizes.size() - (second && sizes.size() > 1 ? 2 : 1)];
  };
  const auto batch = [](Sizes sizes) { return sizes.slice(0, std::max<size_t>(sizes.size(), 2) - 2); };
  const c10::SymInt x_inner = from_end(xs, options.transpose_x);
  const c10::SymInt y_inner = from_end(ys, !options.transpose_y);
  TORCH_CHECK(same_sizes(x_inner, y_inner), operands(), " cannot be multiplied: the inner sizes ", x_inner, " and ",
              y_inner, " differ");
  auto sizes = broadcast_sizes(batch(xs), batch(ys));
  TORCH_CHECK(sizes, operands(), " have batch axes that do not broadcast");
  if (xs.size() > 1) sizes->push_back(from_end(xs, !options.transpose_x));
  if (ys.size() > 1) sizes->push_back(from_end(ys, options.transpose_y));
  return *std::move(sizes);
}

SizeVector product_sizes(const ProductOptions& options, const Tensor& x, const Tensor& y,
                         const OptionalTensor& addend) {
  SizeVector sizes = product_sizes(options, x.sym_sizes(), y.sym_sizes());
  check_alike(options.op, "x", x, options.y_name, y);
  if (addend) {
    check_alike(options.op, options.addend_name, *addend, "x", x);
    const auto common = broadcast_sizes(sizes, addend->sym_sizes());
    TORCH_CHECK(common && same_sizes(*common, sizes), "torchops.", options.op, ": ", options.addend_name, " ",
                addend->sym_sizes(), " does not broadcast to the result ", Sizes(sizes));
  }
  const bool real_scalars = to_complex(options.alpha).imag() == 0 && to_complex(options.beta).imag() == 0;
  TORCH_CHECK(real_scalars || x.is_complex(), "torchops.", options.op, ": alpha and beta must be real for ",
              x.scalar_type(), " operands");
  return sizes;
}

Tensor product_kernel(const ProductOptions& options, const Tensor& x, const Tensor& y, const OptionalTensor& addend) {
  const SizeVector sizes = product_sizes(options, x, y, addend);
  if (!is_blas_type(x.scalar_type())) {
    // Torch multiplies integers on the CPU and refuses them on a GPU; either way the answer is its own.
    const Tensor out = at::matmul(transposed_if(options.transpose_x, x), transposed_if(options.transpose_y, y));
    return addend ? out.mul_(options.alpha.toLong()).add_(*addend, options.beta.toLong()) : out;
  }
  Tensor out = at::empty_symint(sizes, x.options());
  write_product(options, x, y, addend, out);
  return out;
}

void write_product(const ProductOptions& options, const Tensor& x, const Tensor& y, const OptionalTensor& addend,
                   const Tensor& out) {
  Scaling scaling{to_complex(options.alpha), 0, {}};
  if (addend) scaling = {scaling.alpha, to_complex(options.beta), *addend};
  contract(left_of(x, "x", options.transpose_x), right_of(y, options.y_name, options.transpose_y),
           result_of(out, "out", x.dim(), y.dim()), scaling);
}

}  // namespace torchops
