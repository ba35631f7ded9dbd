#include "strided/linalg/factor/schedule.h"

namespace strided::factor {
namespace {

void add_steps(Problem& part, int64_t begin, int64_t end, const Target& target, std::vector<Step>& steps) {
  part.order = end - begin;
  const auto plan = select(routes(), part, target);
  const int64_t middle = begin + plan->leading;
  steps.push_back({Action::block, begin, middle, end, plan->route});
  if (middle == begin) return;
  const bool forward = part.operation == Operation::cholesky;
  add_steps(part, forward ? begin : middle, forward ? middle : end, target, steps);
  steps.push_back({Action::panel, begin, middle, end});
  add_steps(part, forward ? middle : begin, forward ? end : middle, target, steps);
}

}  // namespace

std::vector<Step> make_schedule(Problem problem, const Target& target) {
  std::vector<Step> steps;
  add_steps(problem, 0, problem.order, target, steps);
  return steps;
}

}  // namespace strided::factor
