#include "ops/linalg/factor.h"

#include <ATen/ops/_linalg_check_errors.h>

#include "ops/products/product.h"

namespace torchops {

using namespace strided;

void check_square(const char* op, const char* name, const Tensor& a) {
  TORCH_CHECK(a.dim() >= 2, "torchops.", op, ": ", name, " ", a.sym_sizes(), " must have at least 2 dimensions");
  TORCH_CHECK(same_sizes(a.sym_size(-1), a.sym_size(-2)), "torchops.", op, ": ", name, " ", a.sym_sizes(),
              " must be batches of square matrices");
  TORCH_CHECK(is_blas_type(a.scalar_type()) && a.element_size() > 2, "torchops.", op, ": ", name,
              " must be float32, float64, complex64 or complex128, but it is ", a.scalar_type());
}

void check_square_result(const char* op, const Tensor& out, const Tensor& out_grad) {
  check_square(op, "out", out);
  check_alike(op, "out_grad", out_grad, "out", out);
  check_sizes(op, "out_grad", out_grad, "out", out.sym_sizes());
}

void check_solution(const char* op, const Tensor& a, const Tensor& out, const Tensor& out_grad) {
  check_square(op, "a", a);
  const SizeVector sizes = solution_sizes(op, a, out.sym_sizes(), /*left=*/true);
  for (const auto& [label, t] : {std::pair("out", out), std::pair("out_grad", out_grad)}) {
    check_alike(op, label, t, "a", a);
    check_sizes(op, label, t, "the solution", sizes);
  }
}

Tensor info_for(const Tensor& a) {
  Tensor info = a.new_empty_symint(a.sym_sizes().slice(0, a.dim() - 2), at::kInt);
  return !a.is_meta() && a.numel() == 0 ? info.zero_() : info;
}

void check_info(const Tensor& info, const char* name) { at::_linalg_check_errors(info, name, info.dim() == 0); }

factor::Problem Factoring::problem() const {
  // A result in DM's place keeps the batch of a matrix that is only broadcast from being taken for more columns.
  Systems t = systems;
  if (operation == Operation::cholesky_grad || operation == Operation::inverse_grad) t.dm = t.x;
  if (info.defined()) {
    at::DimVector sizes(info.sizes());
    at::DimVector strides(info.strides());
    sizes.append(2, 1);
    strides.append(2, 0);
    t.dm = raw_view(info, sizes, strides);
  }
  factor::Problem problem{describe_systems(t), operation, triangular_gradient, transposed, check_nan};
  problem.wants_gradient = systems.dm.defined();
  problem.collapse_axes();
  return problem;
}

void Factoring::run(const factor::Plan& plan, const std::string& result, c10::function_ref<void()> otherwise) const {
  const auto describe_step = [&] {
    const std::string detail = c10::str("batch=", describe(plan.core.batch), " order=", plan.core.order(),
                                        plan.core.is_cholesky() ? "" : " columns=" + describe(plan.core.columns));
    Schedule steps = step_on(systems, result, {plan.route->name, detail, 0, 0, plan.shared_bytes});
    if (plan.fused) steps.push_back({"da", {plan.route->name, "in the same kernel"}});
    return steps;
  };
  issue(systems.x, describe_step, [&](Stream stream) {
    if (!has_kernel(plan)) return otherwise();
    const factor::Buffers buffers{
        {address(systems.m), address(systems.b), address(systems.x), address(systems.y), address(systems.dm)},
        static_cast<int32_t*>(address(info)),
        static_cast<int>(first_row)};
    plan.route->run(plan, buffers, stream);
  });
}

Verdict factoring_verdict(const CallSite& site, Operation operation, const Tensor& a, const Tensor& b, bool left) {
  const Verdict verdict = system_verdict(site, a, b, left);
  if (!verdict.is_taken()) return verdict;
  // The route depends on the matrices, and not on what is solved with them. A forced one does not sway it.
  const Factoring job{.operation = operation, .systems = {.m = a, .b = a, .x = a}};
  Target target = site.target(a);
  target.routes = Routes::all;
  target.named = nullptr;
  return select(factor::routes(), job.problem(), target)->route == &factor::vendor::kRoute ? kNothingToGain : verdict;
}

Tensor outer_sum(const Tensor& x, const Tensor& y, const Tensor& like) {
  // The gradient of a product's left factor. Only that factor's shape matters, and it is laid out by rows.
  const Tensor shape = x.new_empty({}).expand_symint(like.sym_sizes());
  return product_gradients({"outer_sum"}, shape, y, {}, x, {true, false, false})[0];
}

}  // namespace torchops
