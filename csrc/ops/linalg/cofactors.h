// The derivatives of the determinant, in other operators. They hold for singular matrices too, and are differentiable.
#pragma once

#include "ops/linalg/factor.h"

namespace torchops {

// The conjugate of the matrix of cofactors.
Tensor cofactors(const Tensor& a);

// Its derivative at a in the direction x.
Tensor cofactors_tangent(const Tensor& a, const Tensor& x);

inline Tensor scale_matrices(const Tensor& matrices, const Tensor& factors) {
  return matrices * factors.unsqueeze(-1).unsqueeze(-1);
}

inline Tensor trace_of_product(const Tensor& x, const Tensor& y) { return (x.mT() * y).sum({-2, -1}); }

}  // namespace torchops
