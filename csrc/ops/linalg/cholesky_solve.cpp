// cholesky_solve and its gradient.
#include "strided/linalg/small/routines/cholesky_solve.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/cholesky_solve.h>
#include <ATen/ops/empty.h>

#include "ops/compat/gradients.h"
#include "ops/linalg/factor.h"
#include "ops/products/product.h"

namespace torchops {
namespace {

// The triangular solve's kernels are faster on a large factor, on one that is shared, and for few long columns.
bool suits_one_kernel(const Tensor& factor, const Tensor& x) {
  const int64_t n = factor.size(-1);
  return n <= 16 || (n <= 32 && has_own_matrices(factor, x) && 4 * x.size(-1) >= n);
}

Tensor by_two_solves(const Tensor& b, const Tensor& factor, bool upper) {
  const Tensor half = torchops::triangular_solve(upper ? factor.conj() : factor, b, upper, /*transpose=*/upper);
  return torchops::triangular_solve(upper ? factor : factor.conj(), half, upper, /*transpose=*/!upper);
}

// What the running torch's derivatives see of a factor.
Tensor differentiated_part(const Tensor& t, bool upper) {
  return !factor_gradient_is_triangular() ? t : upper ? t.triu() : t.tril();
}

struct CholeskySolve : Operator {
  static constexpr const char* name = "cholesky_solve";
  static constexpr const char* schema = "(Tensor b, Tensor factor, bool upper=False) -> Tensor";
  static constexpr Autocast autocast = Autocast::float32_on_cpu;

  static Tensor kernel(const Tensor& b, const Tensor& factor, bool upper) {
    check_square(name, "factor", factor);
    check_alike(name, "b", b, "factor", factor);
    Tensor out = empty_by_columns(solution_sizes(name, factor, b.sym_sizes(), /*left=*/true), b.options());
    if (!needs_plan(out)) return out;
    using R = small::CholeskySolve;
    if (suits_one_kernel(factor, out) &&
        SmallJob(routine_of<R>(), {{R::L, as_lower(factor, upper)}, {R::B, b}, {R::X, out}}).run("out"))
      return out;
    out.reset();
    return by_two_solves(b, factor, upper);
  }

  static Tensor stock(const Tensor& b, const Tensor& factor, bool upper) {
    return at::cholesky_solve(b, factor, upper);
  }

  static auto saved(const Tensor& out, const Tensor& /*b*/, const Tensor& factor, bool upper) {
    return std::tuple(factor, only_if(factor.requires_grad(), out), upper);
  }
  static Pair backward(const Backprop& back, const Tensor& factor, const Tensor& out, bool upper);

  static constexpr std::array<int64_t, 2> core_axes{2, 2};
  static Tensor tangent(const Tangents& d, const Tensor& out, const Tensor& /*b*/, const Tensor& factor, bool upper) {
    const FullPrecision guard;
    const Tensor moved = through(d[1], [&](const Tensor& t) {
      return torchops::matmul(
          tangent_from_factor(differentiated_part(factor, upper), differentiated_part(t, upper), upper), out);
    });
    return call<CholeskySolve>(minus(d[0], moved), factor, upper);
  }

  static Verdict verdict(CallSite& site, const Tensor& b, const Tensor& factor, bool /*upper*/) {
    return system_verdict(site, factor, b, /*left=*/true);
  }
  static std::vector<Rule> replaces() {
    return {rule<CholeskySolve>(name, name, Keys::autograd),
            rule<CholeskySolve>(name, "_cholesky_solve_helper", Keys::cuda)};
  }
};

// -(db x^H + x db^H) L, or for an upper factor the adjoint of that, in differentiable operators.
Tensor factor_gradient(const Tensor& factor, const Tensor& x, const Tensor& db, bool upper) {
  const auto masked = [&](const Tensor& t) { return differentiated_part(t, upper); };
  const Tensor own = masked(factor);
  // A few columns make a product of low rank, which needs no matrix in between.
  if (TORCH_STATICALLY_KNOWN_TRUE((x.sym_numel() * 6).sym_le(factor.sym_numel())) && x.dim() == factor.dim() &&
      TORCH_STATICALLY_KNOWN_TRUE((x.sym_numel() * x.sym_size(-2)).sym_eq(factor.sym_numel() * x.sym_size(-1)))) {
    const Tensor left = at::cat({db.neg(), x}, -1);
    const Tensor right = at::cat({x, db.neg()}, -1).mH();
    return masked(upper ? torchops::matmul(torchops::matmul(own, left), right)
                        : torchops::matmul(left, torchops::matmul(right, own)));
  }
  Tensor sum = outer_sum(db, x, factor);
  sum = sum.add(sum.mH()).neg_();
  return masked(upper ? torchops::matmul(own, sum) : torchops::matmul(sum, own));
}

// db has the solution's shape.
struct CholeskySolveGrad : Operator {
  static constexpr const char* name = "cholesky_solve_grad";
  static constexpr const char* schema =
      "(Tensor factor, Tensor out, Tensor out_grad, bool upper=False, bool[2] output_mask=[True, True]) -> (Tensor, "
      "Tensor)";

  static Pair kernel(const Tensor& factor, const Tensor& out, const Tensor& g, bool upper, std::array<bool, 2> mask) {
    check_solution(name, factor, out, g);
    if (mask[1] && needs_plan(g) && has_own_matrices(factor, g) && suits_one_kernel(factor, g)) {
      using R = small::CholeskySolveGrad;
      const Tensor db = mask[0] ? empty_by_columns(g.sym_sizes(), g.options()) : Tensor();
      const Tensor da = at::empty_symint(factor.sym_sizes(), g.options());
      const SmallJob job(
          routine_of<R>(),
          {{R::L, as_lower(factor, upper)}, {R::X, out}, {R::G, g}, {R::DB, db}, {R::DL, as_lower(da, upper)}},
          factor_gradient_is_triangular() ? small::kTriangularGradient : 0);
      if (mask[0] ? job.run("db", "da") : job.run("da")) return {db, da};
    }
    return stock(factor, out, g, upper, mask);
  }

  static Pair stock(const Tensor& factor, const Tensor& out, const Tensor& g, bool upper, std::array<bool, 2> mask) {
    check_solution(name, factor, out, g);
    if (!mask[0] && !mask[1]) return {};
    const FullPrecision guard;
    const Tensor db = recorded_as("db", [&] { return call<CholeskySolve>(g, factor, upper); });
    if (!mask[1]) return {db, Tensor()};
    const Tensor da = recorded_as("da", [&] { return factor_gradient(factor, out, db, upper).contiguous(); });
    return {mask[0] ? db : Tensor(), da};
  }
};

// Autograd sums db over the axes that b was broadcast along.
Pair CholeskySolve::backward(const Backprop& back, const Tensor& factor, const Tensor& out, bool upper) {
  return call<CholeskySolveGrad>(factor, out.defined() ? out : back[0], back[0], upper,
                                 std::array{back.wants(0), back.wants(1)});
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchops, library) { define<CholeskySolve, CholeskySolveGrad>(library); }

}  // namespace torchops
