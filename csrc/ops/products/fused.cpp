// Runs both gradients of a product as one problem: describes it, plans it, and executes the plan.
#include <ATen/OpMathType.h>
#include <ATen/ops/empty.h>

#include "ops/products/budget.h"
#include "ops/support/memo.h"
#include "strided/gemm/cost.h"
#include "strided/gemm/fused/plan.h"
#include "strided/gemm/routes/compact/plan.h"
#include "strided/gemm/routes/wgmma/plan.h"
#include "strided/gemm/split_k.h"

namespace torchops {
namespace {

using namespace strided;
using gemm::fused::Gradients, gemm::fused::G, gemm::fused::X, gemm::fused::Y, gemm::fused::DX, gemm::fused::DY;

// The plans for dx and dy, each by itself.
using Separate = std::array<gemm::Route::Chosen, 2>;

// Which gradients share a launch, if that is worth it. At most one of these is set.
struct Fusion {
  std::optional<Separate> side_by_side;
  gemm::fused::Route::Chosen one_pass;
  gemm::Route::Chosen dy_and_bias;
};

int64_t wide_bias_bytes(const gemm::Plan& plan, const at::Tensor& dbias) {
  return std::max<int64_t>(plan.partials, 1) * dbias.numel() * static_cast<int64_t>(sizeof(float));
}

// Whether dy's kernel can sum the bias's gradient on its way, which spares a pass over g.
bool sums_bias(const gemm::Plan& plan, Multiplications products, const at::Tensor& dbias, const Target& target) {
  if (plan.route != &gemm::wgmma::kRoute || plan.packed[gemm::A] || plan.packed[gemm::B]) return false;
  const int64_t columns = dbias.size(-1);
  return plan.scratch_bytes() <= usual_budget(products) &&
         can_sum_columns(static_cast<const gemm::wgmma::Plan&>(plan), dbias.numel() / columns, columns, target);
}

Fusion choose_fusion(const Backward& t, const at::Tensor& dbias, const Target& target) {
  const std::vector<Multiplication> products = separately(t);
  const Separate separate{plan_of(products[0], target), plan_of(products[1], target)};
  if (separate[0]->route == &gemm::compact::kRoute && separate[1]->route == &gemm::compact::kRoute)
    return {.side_by_side = separate};
  const double reading = gemm::stream_cost(static_cast<double>(bytes_of(t[G].tensor)), target);
  const bool with_dy = dbias.defined() && sums_bias(*separate[1], products, dbias, target);
  // A shared copy of g is counted twice here, but the products that need one are far slower than one pass.
  const double apart = separate[0]->microseconds + separate[1]->microseconds + price_chunks(products, target);
  // One pass sums only a row that all of the batch shares.
  const bool with_both = dbias.defined() && dbias.dim() == 1;
  const double for_bias = dbias.defined() ? reading * ((with_dy ? 0 : 1) - (with_both ? 0 : 1)) : 0;
  if (auto plan = gemm::fused::choose(describe_gradients(t, with_both), target, apart + for_bias))
    return {.one_pass = std::move(plan)};
  return with_dy ? Fusion{.dy_and_bias = separate[1]} : Fusion{};
}

const Fusion& cached_fusion(const Backward& t, const at::Tensor& dbias, const Target& target) {
  thread_local Memo<Fusion> fusions;
  fusions.at(target).with({dbias.defined() ? dbias.dim() : 0});
  for (const Matrices& m : t) fusions.with({m.row_dim, m.column_dim}).with_layout(m.tensor);
  return fusions.get([&] { return choose_fusion(t, dbias, target); });
}

void run_dy_and_bias(const gemm::Route::Chosen& plan, const Backward& t, const at::Tensor& dbias,
                     std::complex<double> alpha) {
  const at::Tensor& g = t[G].tensor;
  const int64_t for_dy = plan->scratch_bytes();
  const auto describe = [&]() -> torchops::Schedule {
    Summary summary = gemm::summarize({plan, {}}, {"x", "out_grad", "dy"});
    if (plan->partials != 0) summary.detail += c10::str(", ", plan->partials, " partial sums");
    summary.scratch_bytes = for_dy + wide_bias_bytes(*plan, dbias);
    return {{"dy", summary, plan->microseconds}, {"dbias", {summary.route, "in the same kernel"}}};
  };
  issue(g, describe, [&](Stream stream) {
    if constexpr (kHasCuda) {
      const at::Tensor scratch = at::empty({for_dy + wide_bias_bytes(*plan, dbias)}, g.options().dtype(at::kByte));
      void* const partials = scratch.data_ptr();
      auto* const sums = static_cast<float*>(partials) + for_dy / static_cast<int64_t>(sizeof(float));
      gemm::Operands operands{address(t[X].tensor), address(g), address(t[DY].tensor), alpha};
      if (plan->transposed) std::swap(operands.a, operands.b);
      if (plan->partials != 0) operands = {operands.a, operands.b, partials};
      run_with_column_sums(static_cast<const gemm::wgmma::Plan&>(*plan), operands, sums, stream);
      const Dtype dtype = plan->core.dtype;
      if (plan->partials != 0)
        gemm::add_partials(plan->packed[gemm::C]->axes, plan->partials, dtype,
                           {partials, nullptr, address(t[DY].tensor), alpha}, stream);
      gemm::add_partials({{dbias.numel(), {1, 1}}}, std::max<int64_t>(plan->partials, 1), dtype,
                         {sums, nullptr, address(dbias)}, stream);
    }
  });
}

void run_side_by_side(const Separate& plans, const Backward& t, std::complex<double> alpha) {
  const auto describe = [&]() -> torchops::Schedule {
    Summary second = gemm::summarize({plans[1], {}}, {});
    second.detail += ", in the same launch";
    return {{"dx", gemm::summarize({plans[0], {}}, {}), plans[0]->microseconds + plans[1]->microseconds},
            {"dy", second}};
  };
  issue(t[G].tensor, describe, [&](Stream stream) {
    if constexpr (kHasCuda) {
      const auto data = [&](int i) { return address(t[i].tensor); };
      const auto own = [&](int i) -> const auto& { return static_cast<const gemm::compact::Plan&>(*plans[i]); };
      gemm::compact::run_pair(own(0), {data(G), data(Y), data(DX), alpha}, own(1), {data(X), data(G), data(DY), alpha},
                              stream);
    }
  });
}

torchops::Schedule describe_one_pass(const gemm::fused::Plan& plan) {
  const Summary summary = summarize(plan);
  torchops::Schedule steps{{"dx", summary, plan.microseconds}, {"dy", {summary.route, "in the same kernel"}}};
  if (plan.core.has_bias) steps.push_back({"dbias", {summary.route, "in the same kernel"}});
  return steps;
}

void run_one_pass(const gemm::fused::Plan& plan, const Backward& t, const at::Tensor& dbias, std::complex<double> alpha,
                  Stream stream) {
  const at::Tensor& g = t[G].tensor;
  gemm::fused::Buffers results{{}, address(dbias), alpha};
  for (const int i : {G, X, Y, DX, DY}) results.data[i] = address(t[i].tensor);
  if (plan.core.transposed) {
    std::swap(results.data[X], results.data[Y]);
    std::swap(results.data[DX], results.data[DY]);
  }
  if (plan.splits == 1) return plan.route->run(plan, results, stream);

  const auto [for_dy, for_bias] = partial_elements(plan);
  const at::Tensor scratch = at::empty({for_dy + for_bias}, g.options().dtype(at::toOpMathType(g.scalar_type())));
  gemm::fused::Buffers partials = results;
  partials.data[DY] = scratch.data_ptr();
  if (dbias.defined()) partials.dbias = static_cast<char*>(scratch.data_ptr()) + for_dy * scratch.element_size();
  plan.route->run(plan, partials, stream);
  if constexpr (kHasCuda) {
    gemm::add_partials(plan.unpacking, plan.splits, plan.core.dtype,
                       {partials.data[DY], nullptr, results.data[DY], alpha}, stream);
    if (dbias.defined())
      gemm::add_partials({{dbias.numel(), {1, 1}}}, plan.splits, plan.core.dtype,
                         {partials.dbias, nullptr, results.dbias}, stream);
  }
}

}  // namespace

Gradients describe_gradients(const Backward& t, bool has_bias) {
  Gradients p{*engine_type(t[G].tensor.scalar_type()), {}, Axes<5>(1), Axes<5>(1), Axes<5>(1), {}, has_bias};
  Axes<5>* const rows[] = {&p.m, &p.m, &p.k, &p.m, &p.k};
  Axes<5>* const columns[] = {&p.n, &p.k, &p.n, &p.k, &p.n};
  for (const int i : {G, X, Y, DX, DY}) {
    attach(*rows[i]->begin(), i, t[i].tensor, t[i].row_dim);
    attach(*columns[i]->begin(), i, t[i].tensor, t[i].column_dim);
    p.alignment[i] = alignment(t[i].tensor);
  }
  // An axis that one operand is broadcast along is more rows, or columns, of the other.
  for (int64_t back = 1; back <= t[G].batch_rank(); ++back) {
    Axis<5> axis;
    for (const int i : {G, X, Y, DX, DY}) attach(axis, i, t[i].tensor, t[i].batch_rank() - back);
    (axis.stride[DY] == 0 ? p.m : axis.stride[DX] == 0 ? p.n : p.batch).push_back(axis);
  }
  return p;
}

Written contract_fused(const Backward& t, const at::Tensor& dbias, std::complex<double> alpha) {
  const at::Tensor& g = t[G].tensor;
  if (g.is_cpu() || !needs_plan(g) || !needs_plan(t[X].tensor) || alpha == 0.0) return Written::nothing;
  if (std::any_of(t.begin(), t.end(), [](const Matrices& m) { return m.tensor.is_neg(); })) return Written::nothing;
  const Fusion& fusion = cached_fusion(t, dbias, target_for(g));
  if (fusion.side_by_side) {
    run_side_by_side(*fusion.side_by_side, t, alpha);
    return Written::operands;
  }
  if (const gemm::Route::Chosen plan = fusion.dy_and_bias) {
    contract(separately(t, alpha)[0]);
    run_dy_and_bias(plan, t, dbias, alpha);
    return Written::operands_and_bias;
  }
  if (!fusion.one_pass) return Written::nothing;
  const gemm::fused::Plan& plan = *fusion.one_pass;
  issue(
      g, [&] { return describe_one_pass(plan); },
      [&](Stream stream) { run_one_pass(plan, t, plan.core.has_bias ? dbias : at::Tensor(), alpha, stream); });
  return plan.core.has_bias ? Written::operands_and_bias : Written::operands;
}

}  // namespace torchops
