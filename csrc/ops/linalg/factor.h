// What the factorisations share: their checks, and the planning and launching of one.
#pragma once

#include <ATen/Context.h>

#include "ops/linalg/substitute.h"
#include "ops/linalg/triangular_solve.h"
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
  bool triangular_gradient = false, transposed = false, check_nan = true;

  strided::factor::Problem problem() const;
  strided::factor::Route::Chosen plan() const {
    return select(strided::factor::routes(), problem(), native_target_for(systems.x));
  }

  // Issues the plan's step under the name of this result. `otherwise` runs for a plan that has no kernel of ours.
  void run(
      const strided::factor::Plan& plan, const std::string& result, c10::function_ref<void()> otherwise = [] {}) const;

  // Issues its step, and returns true, if its plan is of this kind.
  bool run_if(bool (*suits)(const strided::factor::Plan&), const std::string& result) const {
    const auto chosen = plan();
    if (suits(*chosen)) run(*chosen, result);
    return suits(*chosen);
  }
};

inline bool is_fused(const strided::factor::Plan& plan) { return plan.fused; }
inline bool has_kernel(const strided::factor::Plan& plan) {
  return plan.route->role == strided::Role::baseline && plan.leading == 0;
}

// The switch's verdict on an operation on these matrices. There is nothing to gain where ATen would factor them for us.
Verdict factoring_verdict(const CallSite& site, Operation operation, const Tensor& a, const Tensor& b,
                          bool left = true);

// Neither TF32 nor autocast reaches the products within a factorisation.
struct FullPrecision {
  at::NoTF32Guard no_tf32;
  c10::impl::ExcludeDispatchKeyGuard no_autocast{c10::autocast_dispatch_keyset};
};

// x y^H, summed over the batch axes that `like` broadcasts along. It is differentiable.
Tensor outer_sum(const Tensor& x, const Tensor& y, const Tensor& like);

}  // namespace torchops
