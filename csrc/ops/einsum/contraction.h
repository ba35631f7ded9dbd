// The one step of every einsum, and of its gradients.
#pragma once

#include "ops/products/product.h"

namespace torchops {

// x * y, summed along the axes where `sizes` has 1, with these dense strides and no temporary. All three have the same
// rank, and broadcast against each other. Its gradients are the same function. `exact` forbids TF32 and autocast.
Tensor contraction(const Tensor& x, const Tensor& y, Sizes sizes, Sizes strides, bool exact = false);

// The same, with gradients that are laid out as given.
Tensor record_contraction(const Tensor& x, const Tensor& y, const std::array<Geometry, 3>& dx_dy_result, bool exact);

// dx if y is defined, and dy if x is.
Pair contraction_gradients(const Tensor& x, const Tensor& y, const Tensor& g, const Geometry& dx, const Geometry& dy,
                           bool exact);

// The engine sorts a contraction's axes into batch, M, N and K by which tensors move along each.
inline Matrices unsorted(const Tensor& t, const char* name) { return {t, name, Matrices::kAbsent, Matrices::kAbsent}; }

}  // namespace torchops
