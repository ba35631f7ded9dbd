#include "ops/products/transformed.h"

#include <ATen/ops/_unsafe_view.h>
#include <ATen/ops/matmul.h>

#include "ops/einsum/contraction.h"

namespace torchops {

Tensor with_matrices(const ProductOptions& options, const Tensor& x, const Tensor& y,
                     c10::function_ref<Tensor(const Tensor&, const Tensor&)> product) {
  const SizeVector sizes = product_sizes(options, x.sym_sizes(), y.sym_sizes());
  const Tensor out = product(x.dim() == 1 ? x.unsqueeze(0) : transposed_if(options.transpose_x, x),
                             y.dim() == 1 ? y.unsqueeze(1) : transposed_if(options.transpose_y, y));
  return out.dim() == static_cast<int64_t>(sizes.size()) ? out : at::_unsafe_view_symint(out, sizes);
}

Tensor product_summed_to(const Tensor& x, const Tensor& y, Sizes wanted) {
  if (!is_blas_type(x.scalar_type()) || any_tensor(is_foreign, x, y))
    return at::matmul(x, y).sum_to_size_symint(wanted);
  SizeVector sizes(std::max<size_t>(std::max(x.dim(), y.dim()), wanted.size()) + 1, 1);
  std::copy_backward(wanted.begin(), wanted.end(), sizes.end() - 1);
  SizeVector strides(sizes.size(), 1);
  for (size_t d = sizes.size() - 1; d > 0; --d) strides[d - 1] = strides[d] * sizes[d].max(1);
  const Tensor sums =
      contraction(with_rank(x.unsqueeze(-2), sizes.size()), with_rank(y.mT().unsqueeze(-3), sizes.size()), sizes,
                  strides, at::NoTF32Guard::should_disable_tf32());
  return at::_unsafe_view_symint(sums, wanted);
}

Tensor product_by_contraction(const ProductOptions& options, const Tensor& x, const Tensor& y) {
  check_alike(options.op, "x", x, options.y_name, y);
  return with_matrices(options, x, y, [&](const Tensor& left, const Tensor& right) {
    return product_summed_to(left, right, product_sizes({options.op}, left.sym_sizes(), right.sym_sizes()));
  });
}

Tensor product_by_matmul(const ProductOptions& options, const Tensor& x, const Tensor& y,
                         const OptionalTensor& addend) {
  product_sizes(options, x, y, addend);
  // What has a factor of zero is not read, and its gradient is zeros.
  const auto read = [](const Tensor& t, const at::Scalar& factor) {
    return to_complex(factor) == 0.0 ? t.masked_fill(t.new_ones({}, at::kBool), 0) : t;
  };
  Tensor out =
      torchops::matmul(read(x, options.alpha), read(y, options.alpha), options.transpose_x, options.transpose_y);
  if (to_complex(options.alpha) != 1.0) out = out * options.alpha;
  return addend ? out.add(read(*addend, options.beta), options.beta) : out;
}

}  // namespace torchops
