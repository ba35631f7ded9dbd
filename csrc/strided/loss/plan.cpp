// The routes of the cross-entropy.
#include "strided/core/layout.h"
#include "strided/loss/cross_entropy.h"

namespace strided::loss {
namespace {

std::optional<Plan> plan_rows(const Route::Asked& request) {
  if (!request.target.cuda) return std::nullopt;
  const CrossEntropy& job = request.problem;
  const int64_t groups = ceil_div(job.classes, kLogitGroup);
  Plan plan;
  plan.threads = static_cast<int>(std::min<int64_t>(kMostThreads, round_up(ceil_div(groups, kGroupsInFlight), 32)));
  // Two blocks share a multiprocessor, so that one reads while the other writes.
  const int64_t room = (request.target.shared_bytes / 2 - 2048) / (kLogitGroup * size_of(job.dtype));
  plan.kept_groups = job.differentiates ? static_cast<int>(std::min(groups, room)) : 0;
  return plan;
}

const Route kRows = Route::of<plan_rows, STRIDED_KERNEL(run)>("rows", Role::baseline);
const Route kLoops = Route::of<any_problem<Route, Plan>>("loops", Role::reference);

}  // namespace

const std::vector<const Route*>& routes() {
  static const std::vector<const Route*> all{&kRows, &kLoops};
  return all;
}

}  // namespace strided::loss
