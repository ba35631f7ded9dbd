// Which form of a factor is saved for the backward: the factor itself, or a copy in the layout that BLAS takes.
#pragma once

#include "ops/einsum/pairs.h"

namespace torchops {

// A factor as torch's bmm takes it.
Grouped grouped(const Factors& f, bool is_x, bool wants_gradient = false);

// The order of a copy's axes, outermost first.
at::DimVector packed_order(const Factors& f, bool is_x);

// For x and y, whether packing it once, and saving that, beats packing it for each product. It holds only where torch
// saves a copy too, so it takes no more memory than torch does.
std::array<bool, 2> saves_packed(const Factors& f);

}  // namespace torchops
