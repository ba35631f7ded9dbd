#include "strided/reduce/plan.h"

#include <optional>

namespace strided::reduce {
namespace {

// Enough threads to keep memory busy, and no more: a second, partial wave or a longer merge costs more than it gains.
int64_t wanted_threads(const Target& target, int64_t bytes_in_flight_per_thread) {
  return std::min<int64_t>(2048, int64_t{64} * 1024 / bytes_in_flight_per_thread) * target.processors;
}

std::optional<Plan> plan_general(const Reduction& r, const Target& target) {
  Plan plan;
  plan.route = target.cuda ? Route::reference : Route::loops;
  if (!target.cuda || target.routes == Routes::reference || r.axes.size() > kMaxRank) return plan;
  return std::nullopt;
}

// Staged rows meet bank conflicts if their length is a multiple of 16 bytes, and the rows route handles those well.
std::optional<Plan> plan_short_rows(const Reduction& r, const Target& target) {
  const int64_t bytes = r.length() * size_of(r.dtype);
  const bool odd = bytes % kVectorBytes != 0;
  if (!r.inner_is_reduced() || r.reduced.size() != 1 || !r.x_is_dense() || bytes > (odd ? 640 : 32))
    return std::nullopt;
  // A few long rows are finished sooner by many lanes each.
  if (r.length() > 32 && r.outputs() < int64_t{32} * target.processors) return std::nullopt;
  constexpr int64_t kSharedBytes = int64_t{16} * 1024;
  Plan plan;
  plan.route = Route::short_rows;
  plan.lanes = bytes <= 64 ? 256 : bytes <= 192 ? 128 : 64;
  const int64_t per_thread =
      std::min(kSharedBytes / (bytes * plan.lanes), r.outputs() / (int64_t{4} * plan.lanes * target.processors));
  plan.rows = plan.lanes * std::clamp<int64_t>(per_thread, 1, kShortRowsPerThread);
  return plan;
}

void split(Plan& plan, int64_t teams, int64_t least_groups_per_lane, int64_t threads) {
  const int64_t wanted = std::max<int64_t>(1, threads / (teams * plan.lanes));
  plan.stretch = round_up(ceil_div(plan.groups, wanted), plan.lanes * least_groups_per_lane);
  plan.splits = ceil_div(plan.groups, plan.stretch);
}

}  // namespace

Reduction::Reduction(Dtype type, Axes<5> all, int x_alignment)
    : dtype(type), axes(collapse(std::move(all), DENSE)), alignment(x_alignment) {
  for (auto& axis : axes) {
    if (axis.stride[OUT] == 0) axis.stride[POSITION] = length();
    (axis.stride[OUT] == 0 ? reduced : kept).push_back(axis);
  }
}

bool Reduction::x_is_dense() const {
  return std::all_of(axes.begin(), axes.end(), [](const Axis<5>& a) { return a.stride[X] == a.stride[DENSE]; });
}

bool Reduction::x_has_vectors(int64_t width) const {
  int64_t strides = first(axes).size;
  for (const auto& axis : rest(axes)) strides |= axis.stride[X];
  return first(axes).stride[X] == 1 && strides % width == 0 && alignment == kVectorBytes;
}

Plan plan_gather(const Reduction& r, const Target& target, bool marking) {
  if (const auto general = plan_general(r, target)) return *general;
  const int64_t width = size_of(r.dtype);
  if (auto staged = plan_short_rows(r, target)) {
    staged->marks = marking;
    return *staged;
  }
  Plan plan;
  plan.early = target.capability >= 90;
  plan.marks = marking && r.x_is_dense() && r.x_has_vectors(kGroup);
  const Axis<5> inner = first(r.axes);
  if (r.inner_is_reduced() && inner.stride[X] == 1 && inner.size >= kGroup) {
    plan.route = Route::rows;
    // A line that may start off a vector boundary has one more, partial, group.
    const int64_t per_line = ceil_div(inner.size, kGroup) + (r.x_has_vectors(kVectorBytes / width) ? 0 : 1);
    const int64_t in_flight = std::max<int64_t>(1, 8 / width);
    plan.groups = per_line * count(rest(r.reduced));
    plan.lanes = static_cast<int>(std::min<int64_t>(32, next_power_of_two(ceil_div(plan.groups, in_flight))));
    split(plan, r.outputs(), 2 * in_flight, wanted_threads(target, 64));
    // A second kernel takes longer than a second round of reads.
    if (plan.lanes == 32 && plan.groups > 32 * in_flight && (plan.splits > 1 || r.outputs() <= target.processors) &&
        plan.splits <= int64_t{2} * kWarps) {
      plan.local = true;
      plan.splits = std::min<int64_t>(
          kWarps,
          next_power_of_two(r.outputs() <= target.processors ? ceil_div(plan.groups, 32 * in_flight) : plan.splits));
      plan.stretch = round_up(ceil_div(plan.groups, plan.splits), plan.lanes);
    }
    return plan;
  }

  plan.route = Route::columns;
  plan.marks = plan.marks && !r.inner_is_reduced();
  const int64_t vector = plan.marks ? kGroup : kVectorBytes / width;
  // Columns of odd width go an element at a time: cutting them from aligned vectors measured 15% to 40% slower.
  plan.width = static_cast<int>(!r.inner_is_reduced() && r.x_has_vectors(vector) ? vector : 1);
  plan.groups = ceil_div(r.length(), kGroup);
  const int64_t teams = r.outputs() / plan.width;
  // A warp reads whole lines if it can lie along the innermost axis. If that is too short, it also goes down.
  const int64_t across = r.inner_is_reduced() ? 1 : std::min<int64_t>(32, next_power_of_two(inner.size / plan.width));
  const int64_t threads = wanted_threads(target, kGroup * std::min<int64_t>(plan.width * width, kVectorBytes));
  const int64_t wanted = std::max(32 / across, next_power_of_two(ceil_div(threads * 3 / 4, teams)));
  plan.lanes = static_cast<int>(std::min({wanted, kThreads / across, next_power_of_two(ceil_div(plan.groups, 2))}));
  split(plan, teams, 4, threads);
  return plan;
}

Plan plan_spread(const Reduction& r, const Target& target) {
  if (const auto general = plan_general(r, target)) return *general;
  if (const auto staged = plan_short_rows(r, target)) return *staged;
  Plan plan;
  const int64_t vector = kVectorBytes / size_of(r.dtype);
  const int64_t inner = first(r.axes).size;
  if (r.inner_is_reduced()) {
    plan.route = Route::rows;
    plan.groups = ceil_div(inner, vector) + (inner % vector == 0 ? 0 : 1);
    plan.lanes = static_cast<int>(std::min<int64_t>(32, next_power_of_two(ceil_div(plan.groups, 4))));
    plan.stretch = int64_t{4} * plan.lanes;
  } else {
    plan.route = Route::columns;
    plan.width = static_cast<int>(inner % vector == 0 ? vector : 1);
    plan.groups = r.length();
    // A long stretch spreads the cost of reading a record, which a thread does once for each of its columns.
    plan.stretch = r.outputs() / plan.width * r.length() >= 32 * wanted_threads(target, 64) ? 32 : 8;
    // Short lines fill whole sectors only if neighbouring threads also go down.
    if (inner * size_of(r.dtype) < 32 && r.length() >= 16) {
      plan.lanes = 4;
      plan.stretch = 32;
    }
  }
  return plan;
}

Summary summarize(const Reduction& r, const Plan& plan) {
  constexpr const char* kRouteNames[] = {"rows", "short_rows", "columns", "reference", "loops"};
  std::string text = "kept=" + describe(r.kept) + " reduced=" + describe(r.reduced);
  if (scratch_bytes(r, plan) != 0) text += ", " + std::to_string(plan.splits) + " partial results";
  return {kRouteNames[static_cast<int>(plan.route)], text, 0, scratch_bytes(r, plan)};
}

}  // namespace strided::reduce
