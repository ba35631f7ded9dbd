#include "strided/reduce/plan.h"

#include <numeric>
#include <optional>

#include "strided/reduce/record.h"
#include "strided/reduce/sum_routes.h"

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

// Stages what the other routes could not move in whole vectors. Lines that they can would meet bank conflicts here.
std::optional<Plan> plan_short_rows(const Reduction& r, const Target& target) {
  if (r.reduced.size() != 1 || !r.x_is_dense()) return std::nullopt;
  const int64_t bytes = r.length() * size_of(r.dtype);
  const bool odd = first(r.axes).size * size_of(r.dtype) % kVectorBytes != 0;
  if (bytes > (odd ? 640 : r.inner_is_reduced() ? 32 : 0)) return std::nullopt;
  // A few long rows are finished sooner by many lanes each.
  if (r.length() > 32 && r.outputs() < int64_t{32} * target.processors) return std::nullopt;
  constexpr int64_t kSharedBytes = int64_t{16} * 1024;
  const int64_t lanes = bytes <= 64 ? 256 : bytes <= 192 ? 128 : 64;
  // A block takes all of the columns that are interleaved, and starts on a vector of dx and a byte of the NaN record.
  const int64_t unit = r.pitch() * kGroup / std::gcd(int64_t{kGroup}, r.pitch() * r.length());
  const int64_t fair = std::min(kSharedBytes / (bytes * lanes), r.outputs() / (4 * lanes * target.processors));
  // A thread has only one result whose gradient may need x.
  const int64_t per_thread = std::clamp<int64_t>(std::max(fair, ceil_div(unit, kThreads)), 1,
                                                 r.length() > kMaskLength ? 1 : kShortRowsPerThread);
  if (unit > kThreads * per_thread || unit * bytes > 2 * kSharedBytes) return std::nullopt;
  Plan plan;
  plan.route = Route::short_rows;
  plan.rows = std::max<int64_t>(1, lanes * per_thread / unit) * unit;
  plan.lanes = static_cast<int>(round_up(ceil_div(plan.rows, per_thread), 32));
  return plan;
}

// A small problem is finished sooner by more threads, running shorter code. Short columns make many threads anyway.
bool has_few_columns(const Reduction& r) { return count(r.axes) < (r.length() >= kGroup ? 1 << 21 : 1 << 19); }

// Adjacent columns that a thread takes: a vector of them, half of one, or one. Cutting odd lines from the aligned
// vectors around them measured slower than going an element at a time.
template <class Fits>
int column_width(const Reduction& r, Fits fits) {
  if (has_few_columns(r)) return 1;
  const int vector = kVectorBytes / static_cast<int>(size_of(r.dtype));
  return fits(vector) ? vector : vector >= 4 && fits(vector / 2) ? vector / 2 : 1;
}

void split(Plan& plan, int64_t teams, int64_t least_groups_per_lane, int64_t threads) {
  const int64_t wanted = std::max<int64_t>(1, threads / (teams * plan.lanes));
  plan.stretch = round_up(ceil_div(plan.groups, wanted), plan.lanes * least_groups_per_lane);
  plan.splits = ceil_div(plan.groups, plan.stretch);
}

bool has_many_short_results(const Reduction& r, const Target& target) {
  return r.reduced.size() == 1 && r.length() <= 12 && r.outputs() >= int64_t{1024} * target.processors;
}

// Vectors of results that a thread can write whole. Only the half types gain by them.
int width_across(const Reduction& r) {
  const auto fits = [&](int columns) { return first(r.axes).stride[OUT] == 1 && r.x_has_vectors(columns); };
  return is_half(r.dtype) ? column_width(r, fits) : 1;
}

// So few bytes go into each result that writing it is much of the work, which the other kernels do piecemeal.
bool is_bound_by_writing(const Reduction& r, const Target& target) {
  return has_many_short_results(r, target) && r.length() * size_of(r.dtype) <= (width_across(r) > 1 ? 16 : 8);
}

// Short columns that a thread would spend its time writing: pairs of the widest reals, or long lines that the result
// interleaves or transposes, so that each of its sectors would be shared by several blocks.
bool is_written_poorly(const Reduction& r, const Target& target) {
  if (!has_many_short_results(r, target) || r.inner_is_reduced()) return false;
  const Axis<5> line = first(r.kept);
  const bool transposed = line.size * size_of(r.dtype) > 256 && line.stride[OUT] > 1;
  if (transposed && r.length() <= 4 && !is_half(r.dtype)) return true;
  const bool interleaved = line.size >= kThreads && line.stride[OUT] > 1 && line.stride[OUT] <= 16;
  return r.length() * size_of(r.dtype) <= (interleaved ? 32 : r.dtype == Dtype::f64 ? 16 : 0);
}

// A thread with so short a column, and no vector of them, would spend its time finding it.
bool goes_across(const Reduction& r, const Plan& plan, const Target& target) {
  const bool long_lines = r.length() <= 3 || (!r.inner_is_reduced() && first(r.kept).size >= kGroup);
  return plan.width == 1 && long_lines && has_many_short_results(r, target);
}

Plan plan_across(const Reduction& r, const Target& target) {
  Plan plan;
  plan.route = Route::columns;
  plan.order = Order::across_runs;
  plan.width = width_across(r);
  const int64_t fair = r.outputs() / plan.width / (int64_t{512} * target.processors);
  plan.rows = std::clamp<int64_t>(fair, 1, most_across(plan.width));
  return plan;
}

// The least threads that lie side by side, each taking `width` columns. A small problem needs them as lanes instead.
// A large one has to read long stretches, or the blocks that share a cache line each fetch it from memory.
int64_t threads_across(const Reduction& r, int width) {
  const int64_t elements = count(r.axes);
  const bool joins_axes = elements >= 1 << 21 && !r.inner_is_reduced() && !r.reduced.empty();
  const int64_t most = elements >= 1 << 24 && width * size_of(r.dtype) <= 4 ? 128 : 32;
  return std::min(most, next_power_of_two((joins_axes ? r.pitch() : first(r.kept).size) / width));
}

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

// Rows that a warp reads in scattered sectors if each lane takes a run of them. A run of shorter rows is itself about a
// sector, and a longer row is several.
bool has_narrow_rows(const Reduction& r) {
  const int64_t bytes = first(r.reduced).stride[X] * size_of(r.dtype);
  return r.reduced.size() == 1 && !r.inner_is_reduced() && bytes >= 8 && bytes < 64;
}

Plan plan_columns(Plan plan, const Reduction& r, const Target& target, Gathering kind) {
  const int64_t width = size_of(r.dtype);
  plan.route = Route::columns;
  // To mark, a thread takes a group of columns, and writes their results far from its neighbour's.
  plan.marks = plan.marks && !r.inner_is_reduced() && !has_few_columns(r) && r.length() >= width;
  const auto fits = [&](int columns) { return !r.inner_is_reduced() && r.x_has_vectors(columns); };
  plan.width = plan.marks ? kGroup : column_width(r, fits);
  if (kind != Gathering::extremum && !plan.marks) {
    if (goes_across(r, plan, target)) return plan_across(r, target);
    plan.order = Order::down_runs;
  }
  const bool in_turn = plan.order == Order::in_turn;
  plan.groups = in_turn ? ceil_div(r.length(), kGroup) : count(runs_down(r).starts);
  const int64_t teams = r.outputs() / plan.width;
  // A warp reads whole lines if it can lie along the innermost kept axis. If that is too short, or many reduced
  // elements lie within it, it goes down.
  const int64_t within = in_turn ? first(r.axes).size : r.kept.empty() ? r.length() : r.kept[0].stride[DENSE];
  const bool goes_down = r.inner_is_reduced() && within >= int64_t{2} * kGroup;
  const int64_t across = goes_down ? 1 : threads_across(r, plan.width);
  int64_t threads = wanted_threads(target, kGroup * std::min<int64_t>(plan.width * width, kVectorBytes));
  // Fewer of these threads fit at once than are wanted, and with shorter blocks a part-filled last wave costs less.
  if (!in_turn && plan.width == 1 && count(r.axes) >= 1 << 24) threads *= 2;
  const int64_t wanted = std::max(32 / across, next_power_of_two(ceil_div(threads * 3 / 4, teams)));
  // Merging takes as long as reading a group, so lanes get one each only if the GPU would otherwise have idle room.
  const int64_t for_pairs = next_power_of_two(ceil_div(plan.groups, 2));
  const int64_t most = teams * for_pairs >= threads ? for_pairs : next_power_of_two(plan.groups);
  plan.lanes = static_cast<int>(std::min({wanted, kThreads / across, most}));
  plan.lanes_adjoin = goes_down;
  plan.lanes_rotate = !in_turn && has_narrow_rows(r);
  if (plan.lanes_rotate) plan.groups = round_up(plan.groups, plan.lanes);
  // A second kernel takes longer than a second round of reads.
  split(plan, teams, plan.groups <= int64_t{2} * plan.lanes ? 2 : 1, threads);
  return plan;
}

// Among the routes that every reduction has.
Plan plan_shared(const Reduction& r, const Target& target, Gathering kind) {
  const bool marking = kind == Gathering::marking_sum;
  const int64_t width = size_of(r.dtype);
  std::optional<Plan> staged = plan_short_rows(r, target);
  // Going across leaves the NaN record to a second pass, which costs more than staging does unless the sums are pairs.
  const bool may_go_across = kind == Gathering::sum || (marking && r.length() <= (staged ? 2 : 4));
  if (may_go_across && is_bound_by_writing(r, target)) return plan_across(r, target);
  if (staged) {
    staged->marks = marking;
    return *staged;
  }
  if (kind == Gathering::sum && is_written_poorly(r, target)) return plan_across(r, target);
  Plan plan;
  plan.marks = marking && r.x_is_dense() && r.x_has_vectors(kGroup);
  const Axis<5> inner = first(r.axes);
  // Many lines of between one and two groups are mostly partial groups, which a sum can avoid by going down them.
  const bool ragged =
      kind != Gathering::extremum && r.reduced.size() > 1 && inner.size > kGroup && inner.size < int64_t{2} * kGroup;
  if (r.inner_is_reduced() && inner.stride[X] == 1 && inner.size >= kGroup && !ragged) {
    plan.route = Route::rows;
    // A line that may start off a vector boundary has one more, partial, group.
    const int64_t per_line = ceil_div(inner.size, kGroup) + (r.x_has_vectors(kVectorBytes / width) ? 0 : 1);
    const int64_t in_flight = std::max<int64_t>(1, 8 / width);
    plan.groups = per_line * count(rest(r.reduced));
    plan.lanes = lanes_of_a_row(r, ceil_div(plan.groups, in_flight), target);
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

  return plan_columns(plan, r, target, kind);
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
  return first(axes).stride[X] == 1 && strides % width == 0 &&
         alignment >= std::min<int64_t>(kVectorBytes, width * size_of(dtype));
}

Plan plan_gather(const Reduction& r, const Target& target, Gathering kind) {
  if (const auto general = plan_general(r, target)) return *general;
  const Plan shared = plan_shared(r, target, kind);
  return kind == Gathering::extremum ? shared : plan_sum(r, target, shared);
}

Plan plan_spread(const Reduction& r, const Target& target) {
  if (const auto general = plan_general(r, target)) return *general;
  if (const auto staged = plan_short_rows(r, target)) return *staged;
  Plan plan;
  const int64_t vector = kVectorBytes / size_of(r.dtype);
  const int64_t inner = first(r.axes).size;
  // A thread of `rows` takes one line. If that is a pair or a short odd one, it does better to go down many of them.
  const bool scraps = (inner == 2 || (inner < 8 && inner % 2 != 0)) && r.length() > inner &&
                      count(r.axes) >= wanted_threads(target, 64);
  if (r.inner_is_reduced() && scraps) {
    plan.route = Route::columns;
    plan.groups = r.length();
    plan.lanes = r.length() >= 16 ? 4 : 1;
    plan.stretch = 32;
  } else if (r.inner_is_reduced()) {
    plan.route = Route::rows;
    plan.groups = ceil_div(inner, vector) + (inner % vector == 0 ? 0 : 1);
    plan.lanes = static_cast<int>(std::min<int64_t>(32, next_power_of_two(ceil_div(plan.groups, 4))));
    plan.stretch = int64_t{4} * plan.lanes;
  } else {
    plan.route = Route::columns;
    plan.width = column_width(r, [&](int columns) { return inner % columns == 0; });
    if (plan.width == 1 && has_many_short_results(r, target) && r.length() * size_of(r.dtype) < 32)
      plan.order = Order::across_runs;
    plan.groups = r.length();
    // A long stretch spreads the cost of reading a record, which a thread does once for each of its columns.
    plan.stretch = r.outputs() / plan.width * r.length() >= 32 * wanted_threads(target, 64) ? 32 : 8;
    // Short lines fill whole sectors only if neighbouring threads also go down.
    const int64_t line_bytes = inner * size_of(r.dtype);
    if (line_bytes < 128 && line_bytes % 32 != 0 && r.length() >= 16) {
      plan.lanes = 4;
      plan.stretch = 32;
    }
  }
  return plan;
}

Runs<2> runs_across(const Reduction& r, const Plan& plan) {
  const Axes<2> results = collapse(in_vectors(project(r.kept, X, OUT), plan.width), 1);
  return runs_for_writing(results, 0, size_of(r.dtype), static_cast<int>(plan.rows));
}

Summary summarize(const Reduction& r, const Plan& plan) {
  constexpr const char* kRouteNames[] = {"rows", "short_rows", "columns", "folded", "compact", "reference", "loops"};
  std::string text = "kept=" + describe(r.kept) + " reduced=" + describe(r.reduced);
  if (scratch_bytes(r, plan) != 0) text += ", " + std::to_string(plan.splits) + " partial results";
  return {kRouteNames[static_cast<int>(plan.route)], text, 0, scratch_bytes(r, plan)};
}

}  // namespace strided::reduce
