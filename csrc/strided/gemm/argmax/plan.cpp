#include "strided/gemm/argmax/plan.h"

#include <limits>

#include "strided/gemm/cost.h"

namespace strided::gemm::argmax {
namespace {

// Unlike `project`, it merges no axes.
template <class... Operands>
Axes<sizeof...(Operands)> keep(const Axes<kOperands>& axes, Operands... operands) {
  Axes<sizeof...(Operands)> result;
  for (const auto& axis : axes) result.push_back({axis.size, {axis.stride[operands]...}});
  return result;
}

// A tile has columns of one maximum only, and costs about a block more than its width. Four blocks would not fit in
// registers.
int tile_width(int64_t columns) {
  const auto cost = [&](int width) { return ceil_div(columns, width) * (width + hopper::kSide); };
  int best = hopper::kSide;
  for (int width = best; width <= 3 * hopper::kSide; width += hopper::kSide)
    best = cost(width) < cost(best) ? width : best;
  return best;
}

// A job is the tiles along a maximum that one block takes. Ending a job costs about a tile, and long ones may leave
// multiprocessors idle.
int64_t tiles_per_job(int64_t tiles, int64_t maxima, int tile_n, int processors) {
  const auto cost = [&](int64_t job_tiles) {
    return ceil_div(maxima * ceil_div(tiles, job_tiles), processors) * (job_tiles + 1);
  };
  const int64_t fewest = ceil_div(tiles, kMostJobColumns / tile_n);
  int64_t best = ceil_div(tiles, fewest);
  for (int64_t parts = fewest + 1; parts <= std::min(tiles, fewest + processors); ++parts) {
    if (const int64_t job_tiles = ceil_div(tiles, parts); cost(job_tiles) < cost(best)) best = job_tiles;
  }
  return best;
}

bool hides_columns(const PlacedAdjustment& a) {
  return a.kind == Adjustment::Kind::fill && a.constant == -std::numeric_limits<double>::infinity() && !a.by_row;
}

std::optional<FusedPlan> make_plan(const Route::Asked& request) {
  Problem p = request.problem;
  const Target& target = request.target;
  if (!target.cuda || !target.wgmma || !is_half(p.dtype) || p.k.size == 0) return std::nullopt;
  if (p.adjustments.size() > kMostAdjustments) return std::nullopt;
  p.batch = collapse(p.batch, C);
  const Axes<kOperands> n = join({p.along}, collapse(p.others, B));
  const Axes<kOperands> m = collapse(p.m, A);
  std::vector<PlacedAdjustment> adjustments;
  for (const Adjustment& adjustment : p.adjustments) {
    const int operand = ADJUSTMENTS + static_cast<int>(adjustments.size());
    const bool by_row = reach(m, operand) != 1;
    if (by_row && p.along.size > 1 && p.along.stride[operand] != 0) return std::nullopt;
    adjustments.push_back({adjustment, by_row, keep(p.batch, operand), keep(m, operand), keep(n, operand)});
  }
  const bool only_hides =
      !p.widens && (adjustments.empty() || (adjustments.size() == 1 && hides_columns(adjustments[0])));
  const Axes<1> lines = project(m, A);
  const bool is_flat = lines.size() == 1;
  const Product core{p.dtype,
                     keep(p.batch, A, B, C),
                     is_flat ? Axes<3>{{lines[0].size, {lines[0].stride[0], 0, 0}}} : keep(m, A, B, C),
                     keep(n, A, B, C),
                     keep({p.k}, A, B, C),
                     {p.alignment[A], p.alignment[B], kVectorBytes}};
  if (!hopper::is_indexable({core.batch, core.m, core.n, core.k}) || !hopper::is_indexable({m})) return std::nullopt;
  const int tile_n = tile_width(p.along.size);
  const int64_t maxima = count(core.batch) * count(rest(n)) * ceil_div(count(m), int64_t{2} * hopper::kSide);
  const wgmma::Layout layout(core, tile_n,
                             tiles_per_job(ceil_div(p.along.size, tile_n), maxima, tile_n, target.processors));
  if (!wgmma::suits_main_loop(core, layout)) return std::nullopt;
  FusedPlan plan{{},         core,
                 layout,     adjustments,
                 p.widens,   only_hides,
                 keep(m, C), is_flat ? first(m).size : layout.m_run,
                 tile_n,     target.processors};
  plan.shared_bytes = layout.memory.bytes;
  // In k-tiles. Finding a tile's maxima takes about one. The kernel that adjusts them takes seven, one more for each
  // adjustment, and one for fp32.
  const int64_t adjusting = 7 + static_cast<int64_t>(adjustments.size()) + (p.widens ? 1 : 0);
  const WgmmaCosts& costs = target.profile().wgmma;
  const double k_tile = tile_n == 64    ? costs.k_tile_64_cycles
                        : tile_n == 128 ? costs.k_tile_128_cycles
                                        : costs.k_tile_192_cycles;
  const int64_t tiles = ceil_div(count(core.batch) * layout.down * layout.across, target.processors);
  const auto cost = [&](int64_t epilogue) {
    return kernel_cost(static_cast<double>(tiles * (layout.k_tiles + epilogue)) * k_tile, 0, target);
  };
  plan.microseconds = cost(only_hides ? 1 : adjusting);
  plan.tie_microseconds = cost(adjusting);
  return plan;
}

const Route kFused = Route::of<make_plan, STRIDED_KERNEL(run)>("fused", Role::baseline);
const Route kChunks = Route::of<any_problem<Route, Plan>>("chunks", Role::reference);

}  // namespace

const std::vector<const Route*>& routes() {
  static const std::vector<const Route*> all{&kFused, &kChunks};
  return all;
}

}  // namespace strided::gemm::argmax
