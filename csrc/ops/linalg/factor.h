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

// Whether a has a matrix for each of x's, so that one kernel can form its gradient with no sum over the batch. Many
// columns are better shared among several blocks.
inline bool has_own_matrices(const Tensor& a, const Tensor& x) {
  constexpr int64_t kMostFusedColumns = 128;
  return x.size(-1) <= kMostFusedColumns && a.numel() / a.size(-1) == x.numel() / x.size(-1);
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

// The first result of torchops::inv_ex, through the dispatcher.
Tensor inverse_of(const Tensor& a);

// torchops::qr, through the dispatcher.
Pair reduced_qr(const Tensor& a);

// For a factorisation by itself: on the CPU, with no gradient to compute, torch has nothing that we could leave out.
inline bool is_one_lapack_call(const CallSite& site, const Tensor& a) {
  return !site.target(a).cuda && !site.differentiates(a);
}

// Neither TF32 nor autocast reaches the products within a factorisation.
struct FullPrecision {
  at::NoTF32Guard no_tf32;
  c10::impl::ExcludeDispatchKeyGuard no_autocast{c10::autocast_dispatch_keyset};
};

// x y^H, summed over the batch axes that `like` broadcasts along. It is differentiable.
Tensor outer_sum(const Tensor& x, const Tensor& y, const Tensor& like);

}  // namespace torchops
