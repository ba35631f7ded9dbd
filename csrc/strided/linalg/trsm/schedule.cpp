#include "strided/linalg/trsm/schedule.h"

#include "strided/linalg/trsm/routes/blocked/plan.h"

namespace strided::trsm {
namespace {

// The half that depends on nothing, then the other less that one's contribution.
void add_halves(const Plan& plan, Rows rows, System part, const Target& target, std::vector<Step>& steps) {
  const int64_t leading = static_cast<const blocked::Plan&>(plan).leading;
  const int64_t middle = part.upper ? rows.end - leading : rows.begin + leading;
  const Rows top{rows.begin, middle};
  const Rows bottom{middle, rows.end};
  const auto solve = [&](Rows half) {
    part.rows.size = part.across.size = half.end - half.begin;
    Route::Chosen own = select(routes(), part, target);
    if (own->route == &blocked::kRoute) return add_halves(*own, half, part, target, steps);
    steps.push_back({std::move(own), half, {}});
  };
  const auto [head, tail] = part.upper ? std::pair(bottom, top) : std::pair(top, bottom);
  solve(head);
  steps.push_back({nullptr, tail, head});
  solve(tail);
}

}  // namespace

Schedule make_schedule(System system, const Target& target) {
  system.collapse_axes();
  Schedule schedule{select(routes(), system, target), {}};
  if (schedule.plan->route != &blocked::kRoute) return schedule;
  system.wants_gradient = false;
  const auto in_place = [](Axis<5>& axis) { axis.stride = {axis.stride[M], axis.stride[X], axis.stride[X], 0, 0}; };
  in_place(system.rows);
  in_place(system.across);
  std::for_each(system.columns.begin(), system.columns.end(), in_place);
  for (Axis<5> axis : std::exchange(system.batch, {})) {
    in_place(axis);
    (axis.stride[M] == 0 ? system.columns : system.batch).push_back(axis);
  }
  system.collapse_axes();
  add_halves(*schedule.plan, {0, system.order()}, system, target, schedule.steps);
  return schedule;
}

Summary summarize(const Plan& plan) {
  const System& s = plan.core;
  return {plan.route->name,
          "batch=" + describe(s.batch) + " order=" + std::to_string(s.order()) + " columns=" + describe(s.columns), 0,
          plan.scratch_bytes, plan.shared_bytes};
}

}  // namespace strided::trsm
