// What the factorisations share: their checks, and the planning and launching of one.
#pragma once

#include <ATen/Context.h>

#include "ops/solve/solve.h"
#include "ops/solve/substitute.h"
#include "ops/support/operator.h"
#include "strided/linalg/factor/plan.h"

namespace torchops {

using strided::factor::Operation;

// Requires a batch of square matrices in single or double precision.
void check_square(const char* op, const char* name, const Tensor& a);

// Requires a result of that kind, and its gradient.
void check_square_result(const char* op, const Tensor& out, const Tensor& out_grad);

// Requires the solution of a system with matrices `a`, and its gradient.
void check_solution(const char* op, const Tensor& a, const Tensor& out, const Tensor& out_grad);

// LAPACK's status for each matrix. It is filled in only if the matrices are empty.
Tensor info_for(const Tensor& a);

// Raises LinAlgError if a matrix failed. It waits for the device.
void check_info(const Tensor& info, const char* name);

// An operation on tensors, which are those of strided/linalg/factor/plan.h. `info` is defined if it gives that.
struct Factoring {
  Operation operation{};
  Systems systems{};
  Tensor info{};
  int64_t first_row = 0;
  bool triangular_gradient = false;

  strided::factor::Route::Chosen plan() const;

  // Launches a plan that has a kernel, and returns true. `explain` hears of any plan, as that of the named result.
  bool run(const strided::factor::Plan& plan, const std::string& result) const;
};

// Neither TF32 nor autocast reaches the products within a factorisation.
struct FullPrecision {
  at::NoTF32Guard no_tf32;
  c10::impl::ExcludeDispatchKeyGuard no_autocast{c10::autocast_dispatch_keyset};
};

// x y^H, summed over the batch axes that `like` broadcasts along. It is differentiable.
Tensor outer_sum(const Tensor& x, const Tensor& y, const Tensor& like);

// Whether torch.linalg.solve takes b for a batch of vectors.
bool are_vectors(const Tensor& a, const Tensor& b);

// Torch 2.11 gives cholesky_solve's factor a full gradient, and 2.16 a triangular one.
bool factor_gradient_is_triangular();

}  // namespace torchops
