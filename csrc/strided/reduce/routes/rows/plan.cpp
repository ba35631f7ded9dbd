#include "strided/reduce/routes/rows/plan.h"

#include "strided/reduce/routes/columns/plan.h"
#include "strided/reduce/rules.h"

namespace strided::reduce::rows {
namespace {

// Lanes that read a row in one round, unless there are rows enough to keep the GPU busy with fewer. Several rounds then
// share the cost of finding and merging a row, and leave fewer lanes idle in the last.
int lanes_of_a_row(const Reduction& r, int64_t loads, const Target& target) {
  int64_t lanes = std::min<int64_t>(32, next_power_of_two(loads));
  // Lines of whole groups are cheap to find, and lose more by being read in short pieces.
  const int64_t least = r.x_has_vectors(kGroup) ? 8 : 1;
  while (lanes > least && loads <= 5 * (lanes / 2) && r.outputs() * (lanes / 2) >= int64_t{512} * target.processors)
    lanes /= 2;
  return static_cast<int>(lanes);
}

Plan plan_forward(const Reduction& r, const Target& target, Pass pass) {
  const int64_t width = size_of(r.dtype);
  const Axis<5> inner = first(r.axes);
  Plan plan;
  plan.marks = pass == Pass::marking_sum && r.x_is_dense() && r.x_has_vectors(kGroup);
  // A line that may start off a vector boundary has one more, partial, group.
  const int64_t per_line = ceil_div(inner.size, kGroup) + (r.x_has_vectors(kVectorBytes / width) ? 0 : 1);
  const int64_t in_flight = std::max<int64_t>(1, 8 / width);
  plan.groups = per_line * count(rest(r.reduced));
  plan.lanes = lanes_of_a_row(r, ceil_div(plan.groups, in_flight), target);
  split_groups(plan, r.outputs(), 2 * in_flight, wanted_threads(target, 64));
  // A second kernel takes longer than a second round of reads.
  if (plan.lanes == 32 && plan.groups > 32 * in_flight && (plan.splits > 1 || r.outputs() <= target.processors) &&
      plan.splits <= int64_t{2} * kWarps) {
    plan.local = true;
    plan.splits = std::min<int64_t>(
        kWarps,
        next_power_of_two(r.outputs() <= target.processors ? ceil_div(plan.groups, 32 * in_flight) : plan.splits));
    plan.groups_per_split = round_up(ceil_div(plan.groups, plan.splits), plan.lanes);
  }
  return plan;
}

Plan plan_backward(const Reduction& r) {
  const int64_t vector = kVectorBytes / size_of(r.dtype);
  const int64_t inner = first(r.axes).size;
  Plan plan;
  plan.groups = ceil_div(inner, vector) + (inner % vector == 0 ? 0 : 1);
  plan.lanes = static_cast<int>(std::min<int64_t>(32, next_power_of_two(ceil_div(plan.groups, 4))));
  plan.groups_per_split = int64_t{4} * plan.lanes;
  return plan;
}

std::optional<Plan> make_plan(const Request& request) {
  const auto& [r, pass] = request.problem;
  const Target& target = request.target;
  if (!suits_kernels(request) || !r.inner_is_reduced()) return std::nullopt;
  if (pass == Pass::backward) return has_scraps(r, target) ? std::nullopt : std::optional(plan_backward(r));
  const Axis<5> inner = first(r.axes);
  // Many lines of between one and two groups are mostly partial groups, which a sum can avoid by going down them.
  const bool ragged = is_sum(pass) && r.reduced.size() > 1 && inner.size > kGroup && inner.size < int64_t{2} * kGroup;
  if (inner.stride[X] != 1 || inner.size < kGroup || ragged || columns::is_bound_by_writing(request))
    return std::nullopt;
  return plan_forward(r, target, pass);
}

}  // namespace

const Route kRoute = Route::of<make_plan, STRIDED_KERNEL(run)>("rows", Role::baseline);

}  // namespace strided::reduce::rows
