#pragma once

#include <ATen/core/Tensor.h>

namespace torchops {

// Applies strided::reduce::flip_key to each element. Both are contiguous, with 4- or 8-byte elements; `to` may be
// `from`.
void flip_keys(const at::Tensor& from, const at::Tensor& to, int nan_sign);

}  // namespace torchops
