// The singular value decomposition, for the operators that are built on it.
#pragma once

#include "ops/support/tensors.h"

namespace torchops {

// U, S and Vh, through the dispatcher.
Triple reduced_svd(const Tensor& a);

}  // namespace torchops
