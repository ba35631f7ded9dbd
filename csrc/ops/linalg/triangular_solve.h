// What the factorisations take from the triangular solve.
#pragma once

#include "ops/support/tensors.h"
#include "ops/switch/verdict.h"

namespace torchops {

// Checks the operands of a x = b, or of x a = b, and returns x's sizes.
SizeVector solution_sizes(const char* op, const at::Tensor& a, Sizes b_sizes, bool left);

// The switch's verdict on a system that our kernels solve or factor, with matrices `a` and right-hand sides `b`.
Verdict system_verdict(const CallSite& site, const Tensor& a, const Tensor& b, bool left);

// The same for a call that is known to be valid.
Verdict weigh_against_library(const CallSite& site, const Tensor& a, const Tensor& b);

// torchops::triangular_solve, through the dispatcher.
at::Tensor triangular_solve(const at::Tensor& a, const at::Tensor& b, bool upper, bool transpose, bool left = true,
                            bool unit = false);

}  // namespace torchops
