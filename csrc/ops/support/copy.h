// Copies below autograd, by the engine's kernels on a GPU. They start sooner than ATen's, and transpose faster.
#pragma once

#include "ops/support/tensors.h"

namespace torchops {

// From stride `from` of each axis to the other one. The stored values are copied, whatever the tensors' lazy flags.
void copy_stored(strided::Axes<2> axes, int from, const at::Tensor& source, const at::Tensor& destination,
                 bool conj = false);

// destination.copy_(source), for tensors of one floating dtype and one device that do not overlap.
void copy_values(const at::Tensor& source, const at::Tensor& destination);

// scale * view, as a dense tensor with the strides that torch would give it, in one pass. For a plain CUDA tensor of a
// real floating type.
at::Tensor expand_scaled(const at::Tensor& view, double scale);

// (t * factor).to(type), in one pass where that can be done. `factor` has one element, of t's real floating type.
at::Tensor scaled_as(const at::Tensor& t, const at::Tensor& factor, at::ScalarType type);

}  // namespace torchops
