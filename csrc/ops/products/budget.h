// How much scratch a product may take, so that a training step's peak stays within 1.25 times that of torch's own.
#pragma once

#include "ops/products/contract.h"

namespace torchops {

// What any product may take: a quarter of its operands and result, which are as large as what its backward holds.
int64_t usual_budget(Multiplications products);

// That, and the memory of the copies that torch would make of the same tensors. The fastest plans take `wanted` bytes.
int64_t full_budget(Multiplications products, int64_t wanted);

// The most scratch that a product is let take, for operands and results of this size.
int64_t most_scratch(int64_t bytes);

}  // namespace torchops
