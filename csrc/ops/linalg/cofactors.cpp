#include "ops/linalg/cofactors.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/where.h>

#include <cfloat>

#include "ops/products/product.h"
#include "ops/spectral/svd.h"

namespace torchops {
namespace {

bool is_readable(const Tensor& t) { return is_plain(t) && !t.is_meta() && !is_torch_func_active(); }

// In the place of each element, the product of the others in its row. Nothing is divided, so zeros do no harm.
Tensor products_of_others(const Tensor& t) {
  const auto before = [](const Tensor& u) {
    return at::cat({at::ones_like(u.slice(-1, 0, 1)), u.slice(-1, 0, -1)}, -1).cumprod(-1);
  };
  return before(t) * before(t.flip(-1)).flip(-1);
}

Tensor det_by_lu(const Pair& factors) {
  const auto& [lu, pivots] = factors;
  const Tensor diagonal = lu.diagonal(0, -2, -1);
  return at::where(pivots.eq(at::ones_like(pivots).cumsum(-1)), diagonal, -diagonal).prod(-1);
}

// u middle(u, s, vh) vh, turned as the cofactors of u and vh turn it.
template <class Middle>
Tensor in_singular_basis(const Tensor& a, Middle middle) {
  const auto [u, s, vh] = reduced_svd(a);
  return scale_matrices(torchops::matmul(torchops::matmul(u, middle(u, s, vh).to(a.scalar_type())), vh),
                        (det_of(u) * det_of(vh)).conj());
}

// `by_svd` is for the matrices that are `singular`, and also gets a function that takes the same ones from another
// batch. Unless their values can be read, both ways get a whole batch.
template <class ByInverse, class BySvd>
Tensor merge_ways(const Tensor& a, const Tensor& singular, bool can_read, ByInverse by_inverse, BySvd by_svd) {
  const auto all = [](const Tensor& t) { return t; };
  // Each way is given a matrix with distinct singular values in the place of those that it is not for.
  const Tensor steps = singular.new_ones_symint(a.sym_size(-1), at::kLong).cumsum(0);
  const Tensor harmless = steps.div(steps.max()).add(0.5).to(a.scalar_type()).diag_embed();
  const Tensor mask = singular.unsqueeze(-1).unsqueeze(-1);
  const Tensor regular = by_inverse(at::where(mask, harmless, a));
  if (!can_read) return at::where(mask, by_svd(at::where(mask, a, harmless), all), regular);
  const c10::List<OptionalTensor> which{singular.flatten()};
  const auto listed = [&](const Tensor& t) { return t.reshape({-1, a.size(-1), a.size(-1)}); };
  const auto some = [&](const Tensor& t) { return listed(t).index(which); };
  return listed(regular).index_put(which, by_svd(some(a), some)).reshape(a.sizes());
}

}  // namespace

Tensor cofactors(const Tensor& a) {
  const FullPrecision guard;
  // Near a singular matrix the last pivot is a rounding error, which cancels only if both come from the same factors.
  const auto by_factors = [&](const Pair& factors) {
    const Tensor identity = a.new_ones_symint(a.sym_size(-1)).diag_embed();
    return scale_matrices(solution_by_lu(factors, with_rank(identity, a.dim())).mH(), det_by_lu(factors).conj());
  };
  const Pair factors = lu_of(a);
  if (!is_readable(a)) return by_factors(factors);
  const Tensor singular = det_by_lu(factors).eq(0);
  if (!singular.any().item<bool>()) return by_factors(factors);
  const auto by_inverse = [&](const Tensor& m) { return by_factors(lu_of(m)); };
  const auto by_svd = [](const Tensor& m, auto /*some*/) {
    return in_singular_basis(m, [](auto& /*u*/, auto& s, auto& /*vh*/) { return products_of_others(s).diag_embed(); });
  };
  return merge_ways(a, singular, /*can_read=*/true, by_inverse, by_svd);
}

Tensor cofactors_tangent(const Tensor& a, const Tensor& x) {
  if (TORCH_GUARD_OR_FALSE(a.sym_numel().sym_eq(0))) return a + x;
  const FullPrecision guard;
  const auto with_inverse = [&](const Tensor& m, const Tensor& inverse) {
    const Tensor moved = torchops::matmul(torchops::matmul(inverse, x), inverse);
    return scale_matrices(scale_matrices(inverse, trace_of_product(inverse, x)) - moved, det_of(m)).mH();
  };
  // The cofactors of diag(s) + y are linear in y by the products of all the values but two.
  const auto by_svd = [&](const Tensor& m, auto some) {
    return in_singular_basis(m, [&](const Tensor& u, const Tensor& s, const Tensor& vh) {
      const Tensor diagonal = s.new_ones_symint(s.sym_size(-1), at::kBool).diag_embed();
      const Tensor but_two = products_of_others(at::where(diagonal, 1, s.unsqueeze(-2))).masked_fill(diagonal, 0);
      const Tensor y = torchops::matmul(torchops::matmul(vh, some(x).mH()), u);
      return (but_two * y.diagonal(0, -2, -1).unsqueeze(-2)).sum(-1).diag_embed() - but_two * y;
    });
  };
  // The inverse's two terms cancel, and lose as many digits as the condition number has. A third of them may go. The
  // SVD is not for the other matrices, because its own derivative fails where values repeat.
  const double epsilon = c10::toRealValueType(a.scalar_type()) == at::kFloat ? FLT_EPSILON : DBL_EPSILON;
  const auto largest = [](const Tensor& t) { return t.abs().amax({-2, -1}); };
  const Tensor size = largest(a.detach());
  const Tensor inverse = inverse_of(a);
  const Tensor regular = (size * largest(inverse.detach())).lt(1 / std::cbrt(epsilon));
  const Tensor singular = regular.logical_not().logical_and(size.isfinite());
  const bool can_read = is_readable(a) && is_readable(x);
  if (can_read && !singular.any().item<bool>()) return with_inverse(a, inverse);
  const auto by_inverse = [&](const Tensor& m) { return with_inverse(m, inverse_of(m)); };
  return merge_ways(a, singular, can_read, by_inverse, by_svd);
}

}  // namespace torchops
