// What the factorisations share: their checks, and pieces of their gradients.
#pragma once

#include <ATen/Context.h>

#include "ops/linalg/small.h"
#include "ops/linalg/triangular_solve.h"
#include "ops/support/operator.h"

namespace torchops {

// Requires a batch of matrices in single or double precision.
void check_matrices(const char* op, const char* name, const Tensor& a);

// Requires them to be square too.
void check_square(const char* op, const char* name, const Tensor& a);

// Requires a result of that kind, and its gradient.
void check_square_result(const char* op, const Tensor& out, const Tensor& out_grad);

// Requires the solution of a system with matrices `a`, and its gradient.
void check_solution(const char* op, const Tensor& a, const Tensor& out, const Tensor& out_grad);

// LAPACK's status for each matrix. It is filled in only if the matrices are empty.
Tensor info_for(const Tensor& a);

// Raises LinAlgError if a matrix failed. It waits for the device.
void check_info(const Tensor& info, const char* name);

// Whether a has a matrix for each of x's, so that one kernel can form its gradient with no sum over the batch.
inline bool has_own_matrices(const Tensor& a, const Tensor& x) {
  return x.size(-1) <= small::kMostFusedColumns && a.numel() / a.size(-1) == x.numel() / x.size(-1);
}

// The sizes of like's batch, followed by these.
inline SizeVector with_batch_of(const Tensor& like, std::initializer_list<c10::SymInt> last) {
  SizeVector sizes = like.sym_sizes().slice(0, like.dim() - 2).vec();
  sizes.insert(sizes.end(), last);
  return sizes;
}

// x A = b is A^H x^H = b^H.
inline Tensor with_matrix_on_left(const Tensor& t, bool left) { return left ? t : t.mH(); }

// An upper Cholesky factor is the adjoint of a lower one.
inline Tensor as_lower(const Tensor& factor, bool upper) { return upper ? factor.mH() : factor; }

// The tangent of the matrix that has this Cholesky factor.
Tensor tangent_from_factor(const Tensor& factor, const Tensor& tangent, bool upper);

// The first result of torchops::solve_ex for matrices b, through the dispatcher.
Tensor solution_of(const Tensor& a, const Tensor& b);

// The first result of torchops::inv_ex, through the dispatcher.
Tensor inverse_of(const Tensor& a);

// The factors and pivots of torchops::lu_factor_ex, and torchops::lu_solve, through the dispatcher.
Pair lu_of(const Tensor& a);
Tensor solution_by_lu(const Pair& factors, const Tensor& b);

// torchops::det, through the dispatcher.
Tensor det_of(const Tensor& a);

// For a factorisation by itself: on the CPU, with no gradient to compute, torch has nothing that we could leave out.
inline bool is_one_lapack_call(const CallSite& site, const Tensor& a) {
  return !site.target(a).cuda && !site.differentiates(a);
}

// Neither TF32 nor autocast reaches the products within a factorisation.
struct FullPrecision {
  at::NoTF32Guard no_tf32;
  c10::impl::ExcludeDispatchKeyGuard no_autocast{c10::autocast_dispatch_keyset};
};

// An operator on one batch of matrices.
struct OnMatrices : Operator {
  static constexpr std::array<int64_t, 1> core_axes{2};
};

// The triangle, with its diagonal halved.
inline Tensor half_triangle(const Tensor& t, bool upper) {
  return (upper ? t.triu() + t.triu(1) : t.tril() + t.tril(-1)).mul(0.5);
}

// x y^H, summed over the batch axes that `like` broadcasts along. It is differentiable.
Tensor outer_sum(const Tensor& x, const Tensor& y, const Tensor& like);

}  // namespace torchops
