#include "strided/gemm/fused/routes/wgmma/plan.h"

#include "strided/gemm/cost.h"

namespace strided::gemm::fused::wgmma {

using namespace hopper;

namespace {

double estimate(const Plan& plan, const Target& target) {
  const Layout layout(plan.core, plan.splits);
  const auto& costs = target.profile().gradients.wgmma;
  const auto loading = [&](int operand) {
    const Access access = layout.sides[operand].access;
    return access == Access::by8      ? costs.load_by8_cycles
           : access == Access::skewed ? costs.load_skewed_cycles
                                      : costs.load_narrow_cycles;
  };
  const double step =
      layout.n_blocks * loading(G) +
      layout.k_blocks *
          (loading(X) + (layout.sides[DX].access == Access::by8 ? costs.store_by8_cycles : costs.store_ragged_cycles));
  const double split = costs.split_cycles + static_cast<double>(ceil_div(layout.steps, plan.splits)) * step +
                       costs.block_cycles * layout.n_blocks * layout.k_blocks;
  return costs.start_us +
         cost_of(plan, static_cast<double>(ceil_div(count(plan.core.batch) * plan.splits, plan.blocks)) * split,
                 target);
}

std::optional<Plan> make_plan(const Request& request) {
  const Gradients& p = request.problem;
  const Target& target = request.target;
  const int64_t n = count(p.n);
  const int64_t k = count(p.k);
  const int64_t items = count(p.batch);
  if (!target.wgmma || !is_half(p.dtype) || ceil_div(n, kSide) * ceil_div(k, kSide) > kMostBlocks) return std::nullopt;
  if (!is_indexable({p.batch, p.m, p.n, p.k})) return std::nullopt;
  const Layout whole(p, 1);
  for (const int operand : {G, X, Y}) {
    if (whole.sides[operand].access == Access::single) return std::nullopt;
  }
  const int64_t steps = whole.steps;

  Plan plan;
  plan.core = p;
  plan.blocks = target.processors;
  // The split that finishes soonest, counting a few steps for the start and end of each split.
  const auto time = [&](int64_t parts) {
    return ceil_div(items * parts, plan.blocks) * (ceil_div(steps, parts) + 2) + (parts > 1 ? 4 : 0);
  };
  int64_t best = 1;
  for (int64_t waves = 1; waves <= 4; ++waves) {
    const int64_t parts = std::max<int64_t>(1, std::min({waves * plan.blocks / items, most_splits(p), steps / 2}));
    if (time(parts) < time(best)) best = parts;
  }
  use_splits(plan, best);
  plan.shared_bytes = Layout(plan.core, best).memory.bytes;
  plan.microseconds = estimate(plan, target);
  return plan;
}

}  // namespace

Layout::Layout(const Gradients& p, int64_t splits)
    : n_blocks(static_cast<int>(ceil_div(count(p.n), kSide))), k_blocks(static_cast<int>(ceil_div(count(p.k), kSide))) {
  const auto side = [&](int operand, const Axes<5>& rows, const Axes<5>& columns) {
    return side_of(rows, columns, p.batch, operand, p.alignment[operand], operand >= DX);
  };
  sides = {side(G, p.m, p.n), side(X, p.m, p.k), side(Y, p.k, p.n), side(DX, p.m, p.k), side(DY, p.k, p.n)};
  const auto join_lines = [&](int operand, const Axes<5>& rows, const Axes<5>& columns) {
    const Axes<5>& along = sides[operand].along == 1 ? columns : rows;
    if (along.size() == 1 && suits_spans(sides[operand].along == 1 ? rows : columns, along, operand, kSide))
      sides[operand].access = Access::spans;
  };
  join_lines(DX, p.m, p.k);
  join_lines(DY, p.k, p.n);
  const auto is_skewed_along_m = [&](int operand) {
    return sides[operand].access == Access::skewed && sides[operand].along == 0;
  };
  m_run = run_of(p.m, is_skewed_along_m(G) || is_skewed_along_m(X));
  steps = blocks_of(p.m, m_run);
  const bool skewed = std::any_of(sides.begin(), sides.begin() + DX, [](Side s) { return s.access == Access::skewed; });
  for (int stages = Memory::kMostStages; memory.bytes == 0 || memory.bytes > Memory::kCapacity; --stages) {
    y_buffers = static_cast<int>(ceil_div(stages - 1, steps / splits)) + 1;
    const int slots = stages * (n_blocks + k_blocks) + y_buffers * n_blocks * k_blocks;
    memory = Memory::of(stages, slots, p.has_bias, skewed ? slots : 0, 1);
  }
}

const Route kRoute = Route::of<make_plan, STRIDED_KERNEL(run)>("wgmma", Role::baseline);

}  // namespace strided::gemm::fused::wgmma
