// The routes of matmul_max's gradient.
#include "strided/gemm/argmax/gradient.h"

namespace strided::gemm::argmax {
namespace {

// The kernels count in 32 bits, with room for a block's overshoot.
std::optional<GradientPlan> plan_gather(const GradientRoute::Asked& request) {
  const Choices& c = request.problem;
  const bool fits = c.results.size() <= kMaxRank && std::max(count(c.results), c.y_rows()) < INT32_MAX - 4096;
  return fits && request.target.cuda ? std::optional(GradientPlan{}) : std::nullopt;
}

const GradientRoute kGather = GradientRoute::of<plan_gather>("gather", Role::baseline);
const GradientRoute kLoops = GradientRoute::of<any_problem<GradientRoute, GradientPlan>>("loops", Role::reference);

}  // namespace

const std::vector<const GradientRoute*>& gradient_routes() {
  static const std::vector<const GradientRoute*> all{&kGather, &kLoops};
  return all;
}

}  // namespace strided::gemm::argmax
