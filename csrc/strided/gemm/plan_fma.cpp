// Plans for the fma route: the order of each group's axes, and the shape of a box.
#include "strided/gemm/cost.h"
#include "strided/gemm/fma.h"
#include "strided/gemm/search.h"

namespace strided::gemm {
namespace {

using namespace boxes;

// What the driver keeps for each block.
constexpr int kFixedSharedBytes = 1024;

// A warp's cycles for one term of its squares.
double term_cycles(Dtype dtype) {
  return dtype == Dtype::c128 ? 31 : dtype == Dtype::c64 ? 16 : dtype == Dtype::f64 ? 6.9 : 5.3;
}

double time_of(double cycles, double bytes, const Target& target) { return 1 + kernel_cost(cycles, bytes, target); }

// The pieces of memory of this many elements that the first warp touches in a turn.
double pieces_touched(const Walk& walk, int64_t elements) {
  std::array<int64_t, 32> pieces{};
  for (int thread = 0; thread < 32; ++thread)
    pieces.at(thread) = offsets_at(walk.axes, thread % walk.threads)[Walk::kOffset] / elements;
  std::sort(pieces.begin(), pieces.end());
  return static_cast<double>(std::unique(pieces.begin(), pieces.end()) - pieces.begin());
}

// What moving one box of an operand costs: a multiprocessor's cycles, and bytes beyond the box's own.
struct Move {
  double cycles, wasted_bytes;
};

Move move_of(const Layout& layout, int operand, int64_t width) {
  const Axes<3> box = join((operand == B ? layout.k : layout.m).inside, (operand == A ? layout.k : layout.n).inside);
  const Walk& walk = layout.walks.at(operand);
  const Axis<1> run = first(collapse(project(box, operand), 0));
  const auto requests = static_cast<double>(ceil_div(walk.threads, 32) * walk.turns);
  const double runs = static_cast<double>(count(box)) / static_cast<double>(run.size);
  const double pieces = run.stride[0] > 2 ? static_cast<double>(count(box)) : runs;
  if (operand == C)
    return {requests * (5.5 + 4.6 * (layout.slices - 1)) + (run.size * width % 32 != 0 ? 2.75 * runs : 0), 12 * pieces};
  return {requests * (1.5 + 1.3 * pieces_touched(walk, 128 / width) + 0.2 * pieces_touched(walk, 32 / width)),
          7.7 * pieces};
}

double estimate(const Plan& plan, const Layout& layout, const Target& target) {
  const Product& p = plan.core;
  const int64_t width = size_of(p.dtype), jobs = layout.tiles * std::max<int64_t>(plan.partials, 1);
  const Move a = move_of(layout, A, width), b = move_of(layout, B, width), c = move_of(layout, C, width);
  const double warps = plan.lanes / 32.0;
  const auto steps = static_cast<double>(plan.terms);
  const double own = term_cycles(p.dtype) * static_cast<double>(ceil_div(layout.k.extent, layout.slices));
  const auto summing_warps = static_cast<double>(ceil_div(int64_t{layout.down} * layout.across * layout.slices, 32));
  // A job keeps its multiprocessor busy, and its block waits besides. Other blocks hide the wait.
  const double busy =
      steps * (32 * warps + a.cycles + b.cycles + own * summing_warps) + 27 * warps * words_of(p.dtype) + c.cycles;
  const double loading = (width == 2 ? 150 : 50) * (layout.walks[A].turns + layout.walks[B].turns);
  const double waiting = steps * (loading + 7.5 * own) + 30 * layout.walks[C].turns;
  const double cycles = static_cast<double>(ceil_div(jobs, target.processors)) * busy +
                        static_cast<double>(ceil_div(jobs, plan.items)) * waiting;
  const double wasted = static_cast<double>(jobs) * (steps * (a.wasted_bytes + b.wasted_bytes) + c.wasted_bytes);
  return time_of(cycles, bytes_moved(p, {}) + wasted, target) + finishing_cost(plan, target);
}

// No box can be estimated at less.
double least_estimate(const Product& p, const Target& target) {
  const double terms = static_cast<double>(p.outputs()) * static_cast<double>(count(p.k)) / (32 * kSquare * kSquare);
  return time_of(terms * term_cycles(p.dtype) / target.processors, bytes_moved(p, {}), target);
}

void consider(Plan plan, const Target& target, std::optional<Plan>& best) {
  const Product& p = plan.core;
  const Layout whole(plan);
  const int64_t shared = whole.shared_bytes + kFixedSharedBytes;
  const Axes<3> box = join(join(whole.m.inside, whole.n.inside), whole.k.inside);
  if (shared > target.shared_bytes || std::max({reach(box, A), reach(box, B), reach(box, C)}) > INT32_MAX / 2) return;
  const int64_t width = size_of(accumulator(p.dtype));
  const int64_t resident =
      std::clamp<int64_t>(target.shared_bytes / shared, 1, resident_blocks(width) * most_threads(width) / plan.lanes);
  const int64_t blocks = resident * target.processors;
  split_slices(plan, whole.steps, blocks / whole.tiles, 2);
  const int64_t jobs = whole.tiles * std::max<int64_t>(plan.partials, 1);
  plan.items = static_cast<int>(std::min(jobs, blocks));
  if (ceil_div(jobs, plan.items) > INT32_MAX / 2 / plan.terms) return;
  plan.microseconds = estimate(plan, plan.partials != 0 ? Layout(plan) : whole, target);
  keep_faster(best, plan);
}

void consider_boxes(Plan plan, const Target& target, std::optional<Plan>& best) {
  const Product& p = plan.core;
  const int64_t widest =
      std::min<int64_t>(int64_t{plan.lanes} * kSquare, std::max<int64_t>(2 * count(p.n) - 1, kSquare));
  for (plan.tile = kSquare; plan.tile <= widest; plan.tile *= 2) {
    const int64_t tallest = plan.lanes / ceil_div(Cut(p.n, plan.tile).extent, kSquare) * kSquare;
    // Short rows are not cut shorter.
    if (plan.tile < std::min<int64_t>(count(p.n), 16) && plan.tile < ceil_div(std::min(count(p.m), tallest), 4))
      continue;
    int last = 0;
    for (const int64_t share : {1, 2, 4, 16}) {
      plan.rows = static_cast<int>(tallest / (share * kSquare) * kSquare);
      if (plan.rows == 0) break;
      const int extent = Cut(p.m, plan.rows).extent;
      if (std::exchange(last, extent) != extent) consider(plan, target, best);
    }
  }
}

}  // namespace

std::optional<Plan> plan_fma(const Product& product, const Target& target, double to_beat) {
  if (!target.cuda || std::max({product.m.size(), product.n.size(), product.k.size()}) > 3) return std::nullopt;
  const auto rank = [](const Axes<3>& group) { return std::max<size_t>(group.size(), 1); };
  if (product.batch.size() + rank(product.m) + rank(product.n) >= kMaxRank) return std::nullopt;
  if (least_estimate(product, target) >= to_beat) return std::nullopt;
  std::optional<Plan> best;
  for_each_order(product, [&](const Product& p) {
    Plan plan = writing_along_n(Route::fma, p);
    for (plan.lanes = most_threads(size_of(p.dtype)); plan.lanes >= kMostThreads / 2; plan.lanes /= 2)
      consider_boxes(plan, target, best);
  });
  return best;
}

}  // namespace strided::gemm
