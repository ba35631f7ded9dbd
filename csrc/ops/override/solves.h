// The override's rules for triangular solves and factorisations. Each takes the arguments of the ATen operator.
#pragma once

#include "ops/override/rules.h"

namespace torchops::override {

Verdict decide_solve_triangular(Arguments arguments);
void run_solve_triangular(torch::jit::Stack& stack);

Verdict decide_triangular_solve(Arguments arguments);
void run_triangular_solve(torch::jit::Stack& stack);

// These operators' arguments are those of ours.
Verdict decide_cholesky(Arguments arguments);
Verdict decide_cholesky_solve(Arguments arguments);
Verdict decide_inverse(Arguments arguments);
Verdict decide_solve(Arguments arguments);

}  // namespace torchops::override
