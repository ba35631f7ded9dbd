// What least squares takes from the pseudoinverse.
#pragma once

#include "ops/support/tensors.h"

namespace torchops {

// torchops::pinv with its default tolerances, and torchops::pinv_grad, through the dispatcher.
Tensor pinv(const Tensor& a);
Tensor pinv_grad(const Tensor& a, const Tensor& out, const Tensor& out_grad);

}  // namespace torchops
