// cholesky_solve and its gradient.
#include <ATen/ops/cat.h>
#include <ATen/ops/cholesky_solve.h>
#include <ATen/ops/empty.h>

#include "ops/compat/gradients.h"
#include "ops/linalg/factor.h"
#include "ops/products/product.h"

namespace torchops {
namespace {

// An upper factor is the adjoint of a lower one.
Factoring solving(const Tensor& factor, bool upper, const Tensor& b, const Tensor& x) {
  return {.operation = Operation::cholesky_solve,
          .systems = {.m = transposed_if(upper, factor), .b = b, .x = x, .conj = upper && factor.is_complex()}};
}

Tensor by_two_solves(const Tensor& b, const Tensor& factor, bool upper) {
  const Tensor half = torchops::triangular_solve(upper ? factor.conj() : factor, b, upper, /*transpose=*/upper);
  return torchops::triangular_solve(upper ? factor : factor.conj(), half, upper, /*transpose=*/!upper);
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
    Factoring job = solving(factor, upper, b, out);
    if (job.run_if(has_kernel, "out")) return out;
    job = {};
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
  const auto masked = [&](const Tensor& t) {
    return !factor_gradient_is_triangular() ? t : upper ? t.triu() : t.tril();
  };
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
    if (!mask[1] || !needs_plan(g)) return stock(factor, out, g, upper, mask);
    Tensor db = empty_by_columns(g.sym_sizes(), g.options());
    Tensor da = at::empty_symint(factor.sym_sizes(), g.options());
    Factoring job = solving(factor, upper, g, db);
    job.systems.y = out;
    job.systems.dm = transposed_if(upper, da);
    job.triangular_gradient = factor_gradient_is_triangular();
    if (job.run_if(is_fused, "db")) return {mask[0] ? db : Tensor(), da};
    job = {};
    db = da = Tensor();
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
