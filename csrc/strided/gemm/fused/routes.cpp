// Decides whether both gradients come from one pass.
#include "strided/gemm/cost.h"
#include "strided/gemm/fused/plan.h"
#include "strided/gemm/search.h"

namespace strided::gemm::fused {

void use_splits(Plan& plan, int64_t splits) {
  plan.splits = splits;
  if (splits == 1) return;
  Gradients& p = plan.core;
  // A partial DY keeps DY's contiguous side.
  const bool along_k = first(p.k).stride[DY] == 1;
  plan.unpacking = make_dense({along_k ? &p.k : &p.n, along_k ? &p.n : &p.k, &p.batch}, DY);
}

int64_t most_splits(const Gradients& p) {
  const int64_t room = partial_bytes(count(p.batch), count(p.m), count(p.n), count(p.k), p.dtype);
  return std::max<int64_t>(1, room / (count(p.batch) * count(p.k) * count(p.n) * size_of(accumulator(p.dtype))));
}

// Sets a multiprocessor's cycles against the bytes, counting whole sectors where an operand has gaps.
double cost_of(const Plan& plan, double cycles, const Target& target) {
  const Gradients& p = plan.core;
  const Axes<5> matrices[] = {join(p.m, p.n), join(p.m, p.k), join(p.k, p.n), join(p.m, p.k), join(p.k, p.n)};
  const int64_t width = size_of(p.dtype);
  double bytes = 0;
  for (const int i : {G, X, Y, DX, DY})
    bytes += static_cast<double>(count(p.batch) * count(matrices[i]) * width *
                                 std::min(least_stride(matrices[i], i), 32 / width));
  const Product both{p.dtype, {{2 * count(p.batch)}}, {{count(p.m)}}, {{count(p.n)}}, {{count(p.k)}}};
  return kernel_cost(cycles, bytes, target) + (plan.splits > 1 ? target.profile().gradients.split_us : 0) +
         fp64_cost(both, target, 4);
}

const std::vector<const Route*>& routes() {
  static const std::vector<const Route*> all{STRIDED_FUSED_ROUTES(STRIDED_LIST_ROUTE)};
  return all;
}

Route::Chosen choose(Gradients p, const Target& target, double apart) {
  const bool named = std::find(routes().begin(), routes().end(), target.named) != routes().end();
  const bool forced = target.routes == Routes::kernels || (target.routes == Routes::only && named);
  // A small problem costs only its launches, and these kernels are slow to start.
  const bool large =
      count(p.batch) * count(p.m) * (count(p.n) + count(p.k)) + count(p.batch) * count(p.n) * count(p.k) >= 1 << 17;
  if (!target.cuda || is_complex(p.dtype) || !(forced || (target.chooses() && large))) return nullptr;
  for (Axes<5>* group : {&p.batch, &p.m, &p.n, &p.k}) *group = collapse(std::move(*group), G);
  // The longer side passes by, and the shorter one stays.
  if (!p.has_bias && (p.n.size() > 1 || (p.m.size() <= 1 && count(p.n) > count(p.m)))) p.transpose();
  if (p.n.size() > 1 || p.batch.size() + 2 > kMaxRank || p.m.size() > kMaxRank || (p.has_bias && !p.batch.empty()))
    return nullptr;
  Route::Chosen plan = select(routes(), p, target);
  if (!plan || (plan->splits > 1 && !target.split_k)) return nullptr;
  return forced || plan->microseconds < trust(target) * apart ? plan : nullptr;
}

Summary summarize(const Plan& plan) {
  Gradients p = plan.core;
  if (p.transposed) p.transpose();
  const auto [for_dy, for_bias] = partial_elements(plan);
  Summary summary{plan.route->name, describe_extents(p.batch, p.m, p.n, p.k), 0,
                  (for_dy + for_bias) * size_of(accumulator(p.dtype)), plan.shared_bytes};
  if (plan.splits > 1) summary.detail += ", " + std::to_string(plan.splits) + " partial sums";
  return summary;
}

}  // namespace strided::gemm::fused
