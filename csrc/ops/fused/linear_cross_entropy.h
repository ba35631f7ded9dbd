// linear_cross_entropy, as the compiled chains call it.
#pragma once

#include <ATen/core/Reduction.h>

#include "ops/fused/token_losses.h"

namespace torchops {

at::Reduction::Reduction reduction_of(std::string_view name);

struct LossOptions {
  std::string_view reduction;
  std::optional<int64_t> ignored;
  double smoothing;
  LogitMap map;
  OptionalTensor row_factors{};  // of the target's sizes, which multiply the terms of a sum and get no gradient
};

// Whether the forward works out the gradients of the input, the weights and the bias that are wanted. Otherwise the
// backward computes the logits again. The rows' own losses scale only the input's gradient row by row.
inline bool differentiates_early(int64_t reduction, std::array<bool, 3> wanted) {
  return reduction != at::Reduction::None || !(wanted[1] || wanted[2]);
}

Tensor linear_cross_entropy(const Tensor& input, const Tensor& weights, const Tensor& target,
                            const OptionalTensor& bias, const OptionalTensor& class_weights,
                            const LossOptions& options);

}  // namespace torchops
