// The products under torch.func and forward-mode AD.
#pragma once

#include "ops/products/product.h"

namespace torchops {

// Calls product(x, y) on matrices, and takes from its result the axes that a vector gained.
Tensor with_matrices(const ProductOptions& options, const Tensor& x, const Tensor& y,
                     c10::function_ref<Tensor(const Tensor&, const Tensor&)> product);

// The product of two batches of matrices, summed to these sizes. It is one contraction, whose derivatives in both modes
// are contractions again.
Tensor product_summed_to(const Tensor& x, const Tensor& y, Sizes wanted);

// A whole product in that way.
Tensor product_by_contraction(const ProductOptions& options, const Tensor& x, const Tensor& y);

// As torchops::matmul and a sum.
Tensor product_by_matmul(const ProductOptions& options, const Tensor& x, const Tensor& y, const OptionalTensor& addend);

}  // namespace torchops
