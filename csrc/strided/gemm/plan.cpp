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

namespace {

std::optional<Plan> plan_small(const Product& product, const Target& target) {
  // A batch of long dots has too few results for the tiny route's threads.
  const bool dots_first = product.m.empty() && product.n.empty() && count(product.k) >= 16;
  std::optional<Plan> chosen = dots_first ? plan_dots(product, target) : std::nullopt;
  if (!chosen) chosen = plan_tiny(product, target);
  return chosen ? chosen : plan_dots(product, target);
}

std::optional<Plan> plan_fastest(const Product& p, const Target& target, const Sharing& sharing) {
  std::optional<Plan> small = plan_small(p, target);
  if (small && !target.cuda) return small;
  std::optional<Plan> blas = plan_blas(p, target, sharing);
  if (blas && blas->direct && target.cuda) {
    // A few small matrices cost only the launch and one pass through a kernel, and cuBLAS's is shorter.
    const int64_t elements = count(p.batch) * (count(p.m) + count(p.n)) * count(p.k) + p.outputs();
    if (count(blas->core.batch) <= int64_t{2} * target.processors && elements <= 1 << 18 && count(p.k) <= 1024)
      return blas;
    // Aligned half types reach memory speed on the tensor cores, unless most of each tile would be empty.
    const int64_t m = count(blas->core.m);
    const int64_t n = count(blas->core.n);
    const bool fills_tiles = n >= 256 || (std::max(m, n) >= 64 && std::min(m, n) >= 16);
    if (blas->aligned && (!small || (is_half(p.dtype) && fills_tiles))) return blas;
  }
  if (small) return small;
  std::optional<Plan> mma = plan_mma(p, target);
  return mma && (!blas || mma->microseconds < blas->microseconds) ? mma : blas;
}

}  // namespace

Plan plan(Product product, const Target& target, const Sharing& sharing) {
  product.collapse_axes();
  std::optional<Plan> chosen;
  if (target.routes == Routes::all) chosen = plan_fastest(product, target, sharing);
  if (target.routes == Routes::kernels) chosen = plan_mma(product, target);
  if (target.routes == Routes::kernels && (!chosen || count(product.k) <= 8)) {
    if (auto small = plan_small(product, target)) chosen = std::move(small);
  }
  if (!chosen && target.routes != Routes::reference) chosen = plan_blas(product, target, sharing);
  if (!chosen) chosen.emplace().core = product;
  if (chosen->route != Route::blas && product.addend == Addend::row) chosen->core.addend = Addend::result;
  return *chosen;
}

Summary summarize(const Plan& plan, const std::array<const char*, 3>& names, const Sharing& sharing) {
  constexpr const char* kRouteNames[] = {"blas", "tiny", "dots", "mma", "reference"};
  Product core = plan.core;
  if (plan.transposed) core.transpose();
  Summary summary{kRouteNames[static_cast<int>(plan.route)], ""};
  std::string& text = summary.detail;
  text =
      "batch=" + describe(core.batch) + " m=" + describe(core.m) + " n=" + describe(core.n) + " k=" + describe(core.k);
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
