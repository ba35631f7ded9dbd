// Where torch's versions differ in their gradients. The running one is asked when torchops is imported, because within
// a backward pass its nodes may give nothing.
#pragma once

namespace torchops {

// Torch 2.11 gives a mean a dense gradient, and 2.16 a broadcast view.
bool mean_gradient_is_dense();

// Torch 2.11 gives cholesky_solve's factor a full gradient, and 2.16 a triangular one.
bool factor_gradient_is_triangular();

// Torch 2.11 gives None for the gradient of det at an empty tensor, and later versions an empty gradient.
bool empty_determinant_has_gradient();

}  // namespace torchops
