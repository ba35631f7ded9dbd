// Where torch saves a copy of an operand, a later write to the operand does not reach its backward. There the switch
// saves a snapshot.
#pragma once

#include "ops/support/tensors.h"

namespace torchops {

// A differentiable copy whose axes are stored in this order, outermost first, or in t's own order if none is given.
// Axes that t is expanded along stay expanded, and take no memory.
Tensor snapshot(const Tensor& t, at::IntArrayRef order = {});

}  // namespace torchops
