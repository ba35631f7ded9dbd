#include "strided/reduce/routes/columns/plan.h"

#include "strided/reduce/rules.h"

namespace strided::reduce::columns {
namespace {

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

// A warp that moves single halves is bound by its instructions.
bool gains_by_pairs(const Reduction& r) { return is_half(r.dtype) && !has_few_columns(r); }

bool has_many_short_results(const Reduction& r, const Target& target) {
  return r.reduced.size() == 1 && r.length() <= 12 && r.outputs() >= int64_t{1024} * target.processors;
}

// Vectors of results that a thread can write whole. Only the half types gain by them.
int width_across(const Reduction& r) {
  const auto fits = [&](int columns) { return first(r.axes).stride[OUT] == 1 && r.x_has_vectors(columns); };
  return is_half(r.dtype) ? column_width(r, fits) : 1;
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
  plan.order = Order::across_runs;
  plan.width = width_across(r);
  const int64_t fair = r.outputs() / plan.width / (int64_t{512} * target.processors);
  plan.rows = std::clamp<int64_t>(fair, 1, most_across(plan.width));
  return plan;
}

// The least threads that lie side by side, each taking `width` columns. A small problem needs them as lanes instead.
// A large one has to read long runs, or the blocks that share a cache line each fetch it from memory.
int64_t threads_across(const Reduction& r, int width) {
  const int64_t elements = count(r.axes);
  const bool joins_axes = elements >= 1 << 21 && !r.inner_is_reduced() && !r.reduced.empty();
  const int64_t most = elements >= 1 << 24 && width * size_of(r.dtype) <= 4 ? 128 : 32;
  return std::min(most, next_power_of_two((joins_axes ? r.pitch() : first(r.kept).size) / width));
}

// Rows that a warp reads in scattered sectors if each lane takes a run of them. A run of shorter rows is itself about a
// sector, and a longer row is several.
bool has_narrow_rows(const Reduction& r) {
  const int64_t bytes = first(r.reduced).stride[X] * size_of(r.dtype);
  return r.reduced.size() == 1 && !r.inner_is_reduced() && bytes >= 8 && bytes < 64;
}

Plan plan_forward(const Reduction& r, const Target& target, Pass pass) {
  const int64_t width = size_of(r.dtype);
  Plan plan;
  // To mark, a thread takes a group of columns, and writes their results far from its neighbour's.
  plan.marks = pass == Pass::marking_sum && r.x_is_dense() && r.x_has_vectors(kGroup) && !r.inner_is_reduced() &&
               !has_few_columns(r) && r.length() >= width;
  const auto fits = [&](int columns) { return !r.inner_is_reduced() && r.x_has_vectors(columns); };
  plan.width = plan.marks ? kGroup : column_width(r, fits);
  if (is_sum(pass) && !plan.marks) {
    if (goes_across(r, plan, target)) return plan_across(r, target);
    plan.order = Order::down_runs;
  }
  if (plan.width == 1 && fits(2) && gains_by_pairs(r)) plan.width = 2;
  const bool in_turn = plan.order == Order::in_turn;
  plan.groups = in_turn ? ceil_div(r.length(), kGroup) : count(runs_down(r).starts);
  const int64_t places = r.outputs() / plan.width;
  // A warp reads whole lines if it can lie along the innermost kept axis. If that is too short, or many reduced
  // elements lie within it, it goes down.
  const int64_t within = in_turn ? first(r.axes).size : r.kept.empty() ? r.length() : r.kept[0].stride[DENSE];
  const bool goes_down = r.inner_is_reduced() && within >= int64_t{2} * kGroup;
  const int64_t across = goes_down ? 1 : threads_across(r, plan.width);
  int64_t threads = wanted_threads(target, kGroup * std::min<int64_t>(plan.width * width, kVectorBytes));
  // Fewer of these threads fit at once than are wanted, and with shorter blocks a part-filled last wave costs less.
  if (!in_turn && plan.width == 1 && count(r.axes) >= 1 << 24) threads *= 2;
  const int64_t wanted = std::max(32 / across, next_power_of_two(ceil_div(threads * 3 / 4, places)));
  // Merging takes as long as reading a group, so lanes get one each only if the GPU would otherwise have idle room.
  const int64_t for_pairs = next_power_of_two(ceil_div(plan.groups, 2));
  const int64_t most = places * for_pairs >= threads ? for_pairs : next_power_of_two(plan.groups);
  plan.lanes = static_cast<int>(std::min({wanted, kThreads / across, most}));
  plan.lanes_adjoin = goes_down;
  plan.lanes_rotate = !in_turn && has_narrow_rows(r);
  if (plan.lanes_rotate) plan.groups = round_up(plan.groups, plan.lanes);
  // A second kernel takes longer than a second round of reads.
  split_groups(plan, places, plan.groups <= int64_t{2} * plan.lanes ? 2 : 1, threads);
  return plan;
}

Plan plan_backward(const Reduction& r, const Target& target) {
  const int64_t inner = first(r.axes).size;
  Plan plan;
  plan.groups = r.length();
  if (r.inner_is_reduced()) {
    plan.lanes = r.length() >= 16 ? 4 : 1;
    plan.groups_per_split = 32;
    return plan;
  }
  plan.width = column_width(r, [&](int columns) { return inner % columns == 0; });
  if (plan.width == 1 && inner % 2 == 0 && gains_by_pairs(r)) plan.width = 2;
  if (plan.width == 1 && has_many_short_results(r, target) && r.length() * size_of(r.dtype) < 32)
    plan.order = Order::across_runs;
  // A long split spreads the cost of reading a record, which a thread does once for each of its columns.
  plan.groups_per_split = r.outputs() / plan.width * r.length() >= 32 * wanted_threads(target, 64) ? 32 : 8;
  // Short lines fill whole sectors only if neighbouring threads also go down.
  const int64_t line_bytes = inner * size_of(r.dtype);
  if (line_bytes < 128 && line_bytes % 32 != 0 && r.length() >= 16) {
    plan.lanes = 4;
    plan.groups_per_split = 32;
  }
  return plan;
}

std::optional<Plan> make_plan(const Request& request) {
  const auto& [r, pass] = request.problem;
  const Target& target = request.target;
  if (!suits_kernels(request)) return std::nullopt;
  if (pass == Pass::backward) return plan_backward(r, target);
  if (is_bound_by_writing(request) || (pass == Pass::sum && is_written_poorly(r, target)))
    return plan_across(r, target);
  return plan_forward(r, target, pass);
}

}  // namespace

Runs<2> runs_across(const Reduction& r, const Plan& plan) {
  const Axes<2> results = collapse(in_vectors(project(r.kept, X, OUT), plan.width), 1);
  return runs_for_writing(results, 0, size_of(r.dtype), static_cast<int>(plan.rows));
}

bool suits_scatter(const Reduction& r) {
  const int64_t width = size_of(r.dtype);
  return !r.inner_is_reduced() && !has_few_columns(r) && r.pitch() * width % 32 != 0 && r.length() * width >= 256;
}

bool is_bound_by_writing(const Request& request, bool staged) {
  const auto& [r, pass] = request.problem;
  // Going across leaves the NaN record to a second pass, which costs more than staging does unless the sums are pairs.
  const bool may_go_across = pass == Pass::sum || (pass == Pass::marking_sum && r.length() <= (staged ? 2 : 4));
  return may_go_across && has_many_short_results(r, request.target) &&
         r.length() * size_of(r.dtype) <= (width_across(r) > 1 ? 16 : 8);
}

const Route kRoute = Route::of<make_plan, STRIDED_KERNEL(run)>("columns", Role::baseline);

}  // namespace strided::reduce::columns
