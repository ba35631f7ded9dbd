// The pass that linear_cross_entropy makes over its rows.
#pragma once

#include "ops/support/operator.h"
#include "strided/loss/cross_entropy.h"

namespace torchops {

using strided::loss::LogitMap;

// Checks the numbers.
LogitMap logit_map(double scale, std::optional<double> cap);

// In torch's own operators, which are differentiable.
Tensor mapped(const Tensor& logits, const LogitMap& map);

// The derivative of the cap, from the mapped logits.
Tensor slope_of_cap(const Tensor& mapped_logits, double cap);

// The rows of x, the classes of `weights`, and each row's target. `class_weights` and `scales` are in the accumulator
// type. A row's gradient is multiplied by its scale before it is rounded for the products, and any of it may be wanted.
struct TokenJob {
  Tensor x, weights, targets;
  OptionalTensor bias, class_weights, scales;
  int64_t ignored;
  double smoothing;
  std::array<bool, 3> wanted;
  LogitMap map;
};

void check_tokens(const TokenJob& job);

// Each row's loss, and the gradients of x, the weights and the bias, all in the accumulator type. The gradients lack
// the factor `map.scale`, and one that is not wanted is empty. It is torchops::_token_losses, through the dispatcher,
// and is not differentiable.
std::array<Tensor, 4> token_losses(const TokenJob& job);

}  // namespace torchops
