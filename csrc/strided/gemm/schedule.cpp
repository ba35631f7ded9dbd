#include "strided/gemm/schedule.h"

#include "strided/gemm/routes.h"

namespace strided::gemm {

Schedule make_schedule(Product product, const Target& target, const Sharing& sharing, bool in_place) {
  product.collapse_axes();
  if (!target.cuda && product.addend == Addend::dense) product.addend = Addend::result;
  Schedule schedule{choose({std::move(product), sharing}, target), {}};
  const Plan& plan = *schedule.plan;
  std::vector<Step>& steps = schedule.steps;
  for (int operand : {A, B}) {
    const bool done = operand == sharing.operand && plan.packed[operand] == sharing.done;
    if (plan.packed[operand]) steps.push_back({done ? Action::reuse : Action::pack, operand});
  }
  const bool adds = plan.core.addend == Addend::result;
  const bool unpacks = plan.packed[C] && plan.partials == 0;
  if (adds && !in_place) steps.push_back({Action::copy_addend});
  if (adds && unpacks) steps.push_back({Action::pack});
  steps.push_back({Action::multiply});
  if (plan.packed[C]) steps.push_back({unpacks ? Action::unpack : Action::finish});
  return schedule;
}

Summary summarize(const Schedule& schedule, const Names& names) {
  const Plan& plan = *schedule.plan;
  Product core = plan.core;
  if (plan.transposed) core.transpose();
  Summary summary{plan.route->name, core.describe(), 0, 0, plan.shared_bytes};
  plan.remark(summary, names);
  std::string& text = summary.detail;
  if (core.wide_result) text += ", into a sum in fp32";
  if (core.addend == Addend::row) text += ", bias in the epilogue";
  if (core.addend == Addend::dense) text += ", addend in the epilogue";
  const int64_t width = size_of(core.dtype);
  for (const auto& [action, operand] : schedule.steps) {
    const std::optional<Packing>& packing = plan.packed[operand];
    if (action == Action::reuse) text += std::string(", reuses packed ") + names[operand];
    if (action == Action::copy_addend) {
      text += ", copies the addend";
      summary.copied_bytes += (packing ? count(packing->axes) : core.outputs()) * width;
    }
    if (action == Action::pack || action == Action::unpack) summary.copied_bytes += count(packing->axes) * width;
    if (action == Action::unpack || (action == Action::pack && operand != C)) {
      text += std::string(", packs ") + names[operand];
      summary.scratch_bytes += plan.scratch_bytes(operand);
    }
    if (action == Action::finish) {
      text += ", " + std::to_string(plan.partials) + " partial sums";
      summary.scratch_bytes += plan.scratch_bytes(C);
    }
  }
  return summary;
}

}  // namespace strided::gemm
