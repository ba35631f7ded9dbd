// cholesky_solve and its gradient.
#include <ATen/ops/cat.h>
#include <ATen/ops/cholesky_solve.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/ones.h>

#include "ops/linalg/factor.h"
#include "ops/products/product.h"
#include "ops/support/autocast.h"
#include "ops/support/planning.h"

namespace torchops {
namespace {

using Pair = std::tuple<Tensor, Tensor>;

// An upper factor is the adjoint of a lower one.
Factoring solving(const Tensor& factor, bool upper, const Tensor& b, const Tensor& x) {
  return {Operation::cholesky_solve,
          {transposed_if(upper, factor), b, x, {}, {}, false, false, upper && factor.is_complex()}};
}

Tensor by_two_solves(const Tensor& b, const Tensor& factor, bool upper) {
  const Tensor half = torchops::triangular_solve(upper ? factor.conj() : factor, b, upper, /*transpose=*/upper);
  return torchops::triangular_solve(upper ? factor : factor.conj(), half, upper, /*transpose=*/!upper);
}

struct CholeskySolve {
  static constexpr const char* name = "cholesky_solve";

  static Tensor kernel(const Tensor& b, const Tensor& factor, bool upper) {
    check_square(name, "factor", factor);
    check_alike(name, "b", b, "factor", factor);
    Tensor out = empty_by_columns(solution_sizes(name, factor, b.sym_sizes(), /*left=*/true), b.options());
    if (!needs_plan(out)) return out;
    const Factoring job = solving(factor, upper, b, out);
    if (const auto plan = job.plan(); plan->route == &strided::factor::staged::kRoute && job.run(*plan, "out"))
      return out;
    out.reset();
    return by_two_solves(b, factor, upper);
  }

  static Tensor stock(const Tensor& b, const Tensor& factor, bool upper) {
    return at::cholesky_solve(b, factor, upper);
  }

  static Tensor record(const Tensor& b, const Tensor& factor, bool upper);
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
struct CholeskySolveGrad {
  static constexpr const char* name = "cholesky_solve_grad";

  static Pair kernel(const Tensor& factor, const Tensor& out, const Tensor& g, bool upper, std::array<bool, 2> mask) {
    check_solution(name, factor, out, g);
    if (!mask[1] || !needs_plan(g)) return stock(factor, out, g, upper, mask);
    Tensor db = empty_by_columns(g.sym_sizes(), g.options());
    Tensor da = at::empty_symint(factor.sym_sizes(), g.options());
    Factoring job = solving(factor, upper, g, db);
    job.systems.y = out;
    job.systems.dm = transposed_if(upper, da);
    job.triangular_gradient = factor_gradient_is_triangular();
    if (const auto plan = job.plan(); plan->fused && job.run(*plan, "db")) return {mask[0] ? db : Tensor(), da};
    job = {};
    db = da = Tensor();
    return stock(factor, out, g, upper, mask);
  }

  static Pair stock(const Tensor& factor, const Tensor& out, const Tensor& g, bool upper, std::array<bool, 2> mask) {
    check_solution(name, factor, out, g);
    if (!mask[0] && !mask[1]) return {};
    const FullPrecision guard;
    const Tensor db = call<CholeskySolve>(g, factor, upper);
    if (explaining() && g.numel() != 0) rename_last_report("db");
    if (!mask[1]) return {db, Tensor()};
    const Tensor da = factor_gradient(factor, out, db, upper).contiguous();
    if (explaining() && g.numel() != 0) rename_last_report("da");
    return {mask[0] ? db : Tensor(), da};
  }

  static constexpr auto record = stock;
};

struct CholeskySolveFunction : torch::autograd::Function<CholeskySolveFunction> {
  static Tensor forward(AutogradContext* ctx, const Tensor& b, const Tensor& factor, bool upper) {
    Tensor out = call_below_autograd<CholeskySolve>(b, factor, upper);
    ctx->set_materialize_grads(false);
    ctx->save_for_backward({factor, factor.requires_grad() ? out : Tensor()});
    ctx->saved_data["upper"] = upper;
    return out;
  }

  // Autograd sums db over the axes that b was broadcast along.
  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    if (!grads[0].defined()) return variable_list(3);
    const variable_list saved = saved_tensors(ctx);
    const Tensor g = strided_gradient(grads[0]);
    const auto [db, da] =
        call<CholeskySolveGrad>(saved[0], saved[1].defined() ? saved[1] : g, g, ctx->saved_data["upper"].toBool(),
                                std::array{ctx->needs_input_grad(0), ctx->needs_input_grad(1)});
    return {db, da, Tensor()};
  }
};

Tensor CholeskySolve::record(const Tensor& b, const Tensor& factor, bool upper) {
  return CholeskySolveFunction::apply(b, factor, upper);
}

}  // namespace

bool factor_gradient_is_triangular() {
  static const bool triangular = [] {
    // As in mean_gradient_is_dense(), torch's own node is called directly, when torchops is imported.
    const c10::InferenceMode no_inference(false);
    const c10::impl::ForceDispatchKeyGuard plain(c10::default_included_set, c10::default_excluded_set);
    const Tensor ones = at::ones({2, 2}, at::TensorOptions(at::kCPU).dtype(at::kFloat));
    const Tensor out = at::cholesky_solve(ones, ones.triu().tril().requires_grad_());
    const at::NoGradGuard no_grad;
    const Tensor gradient = (*out.grad_fn())({ones})[1];
    return gradient.defined() && gradient[0][1].item<float>() == 0;
  }();
  return triangular;
}

TORCH_LIBRARY_FRAGMENT(torchops, library) {
  define<CholeskySolve>(library, "(Tensor b, Tensor factor, bool upper=False) -> Tensor");
  define<CholeskySolveGrad>(library,
                            "(Tensor factor, Tensor out, Tensor out_grad, bool upper=False, bool[2] output_mask=[True, "
                            "True]) -> (Tensor, Tensor)");
  define_in_float<CholeskySolve>(library);
  library.def("_factor_gradient_is_triangular() -> bool", factor_gradient_is_triangular);
}

}  // namespace torchops
