#include "strided/gemm/plan.h"

namespace strided::gemm {

int64_t use_partials(Plan& plan, int64_t parts) {
  Packing packing{{}, 1, {}};
  for (Axes<3>* group : {&plan.core.n, &plan.core.m, &plan.core.batch}) {
    for (auto& axis : *group) {
      packing.axes.push_back({axis.size, {axis.stride[C], packing.elements}});
      axis.stride[C] = packing.elements;
      packing.elements *= axis.size;
    }
  }
  packing.axes = collapse(std::move(packing.axes), 0);
  plan.packed[C] = packing;
  plan.partials = parts;
  return packing.elements;
}

Plan plan(Product product, const Target& target, const Sharing& sharing) {
  product.collapse_axes();
  std::optional<Plan> chosen;
  if (target.routes == Routes::all || target.routes == Routes::kernels) {
    // A batch of long dots has too few results for the tiny route's threads.
    if (target.cuda && product.m.empty() && product.n.empty() && count(product.k) >= 16) chosen = plan_dots(product, target);
    if (!chosen) chosen = plan_tiny(product, target);
    if (!chosen) chosen = plan_dots(product, target);
  }
  if (!chosen && target.routes != Routes::reference) chosen = plan_blas(product, target, sharing);
  if (!chosen) chosen.emplace().core = product;
  if (chosen->route != Route::blas && product.addend == Addend::row) chosen->core.addend = Addend::result;
  return *chosen;
}

Summary summarize(const Plan& plan, const std::array<const char*, 3>& names, const Sharing& sharing) {
  constexpr const char* kRouteNames[] = {"blas", "tiny", "dots", "reference"};
  Product core = plan.core;
  if (plan.transposed) core.transpose();
  Summary summary{kRouteNames[static_cast<int>(plan.route)], ""};
  std::string& text = summary.detail;
  text = "batch=" + describe(core.batch) + " m=" + describe(core.m) + " n=" + describe(core.n) +
         " k=" + describe(core.k);
  summary.scratch_bytes = pointer_bytes(plan);
  if (summary.scratch_bytes != 0) text += ", pointer arrays";
  if (!plan.calls.empty()) text += ", " + describe(plan.calls) + " calls";
  if (!plan.steps.empty()) text += ", summed over " + describe(plan.steps) + " calls";
  if (core.addend == Addend::row) text += ", bias in the epilogue";
  for (int operand : {A, B, C}) {
    const auto& packing = plan.packed[operand];
    if (!packing) continue;
    if (operand == C && plan.partials != 0) {
      text += ", " + std::to_string(plan.partials) + " partial sums";
      summary.scratch_bytes += plan.partials * packing->elements * size_of(accumulator(core.dtype));
    } else if (operand == sharing.operand && packing == sharing.done) {
      text += std::string(", reuses packed ") + names[operand];
    } else {
      text += std::string(", packs ") + names[operand];
      summary.copied_bytes += count(packing->axes) * size_of(core.dtype);
      summary.scratch_bytes += packing->elements * size_of(core.dtype);
    }
  }
  return summary;
}

}  // namespace strided::gemm
