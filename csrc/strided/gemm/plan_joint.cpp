// Decides whether both gradients come from one pass, and plans it.
#include "strided/gemm/cost.h"
#include "strided/gemm/joint.h"
#include "strided/gemm/search.h"

namespace strided::gemm::joint {

using namespace hopper;

namespace {

void use_stretches(Plan& plan, int64_t stretches) {
  plan.stretches = stretches;
  if (stretches == 1) return;
  Gradients& p = plan.core;
  // A partial DY keeps DY's contiguous side.
  const bool along_k = first(p.k).stride[DY] == 1;
  plan.unpacking = make_dense({along_k ? &p.k : &p.n, along_k ? &p.n : &p.k, &p.batch}, DY);
}

int64_t most_stretches(const Gradients& p) {
  return std::max<int64_t>(1,
                           kPartialBytes / (count(p.batch) * count(p.k) * count(p.n) * size_of(accumulator(p.dtype))));
}

// Sets a multiprocessor's cycles against the bytes, counting whole sectors where an operand has gaps.
double cost_of(const Plan& plan, double cycles, const Target& target) {
  const Gradients& p = plan.core;
  const Axes<5> matrices[] = {join(p.m, p.n), join(p.m, p.k), join(p.k, p.n), join(p.m, p.k), join(p.k, p.n)};
  const int64_t width = size_of(p.dtype);
  double bytes = 0;
  for (const int i : {G, X, Y, DX, DY})
    bytes += static_cast<double>(count(p.batch) * count(matrices[i]) * width *
                                 std::min(least_stride(matrices[i], i), 32 / width));
  return kernel_cost(cycles, bytes, target) + (plan.stretches > 1 ? 3 : 0);
}

double estimate_wgmma(const Plan& plan, const Target& target) {
  const Layout layout(plan.core, plan.stretches);
  const auto loading = [&](int operand) {
    const Access access = layout.sides[operand].access;
    return access == Access::by8 ? 520 : access == Access::skewed ? 850 : 580;
  };
  const int step = layout.n_blocks * loading(G) +
                   layout.k_blocks * (loading(X) + (layout.sides[DX].access == Access::by8 ? 200 : 450));
  const int64_t stretch =
      1200 + ceil_div(layout.steps, plan.stretches) * step + int64_t{1500} * layout.n_blocks * layout.k_blocks;
  const int64_t cycles = ceil_div(count(plan.core.batch) * plan.stretches, plan.items) * stretch;
  return 3 + cost_of(plan, static_cast<double>(cycles), target);
}

double estimate_tiny(const Plan& plan, const Target& target) {
  const Gradients& p = plan.core;
  const int64_t n = count(p.n);
  const int64_t k = count(p.k);
  // An operand whose rows are not gapless is staged an element at a time.
  const auto staging = [&](int operand, const Axes<5>& columns) {
    const bool span =
        is_span(plan.items > 1 ? rest(p.m) : Axes<5>{}, {plan.rows, first(p.m).stride}, first(columns), operand);
    return static_cast<double>(count(columns)) * (span ? 0.15 : 0.4);
  };
  const int64_t slices = kTinyThreads / (ceil_div(k, 4) * ceil_div(n, 4));
  // Long rows of G leave room for few of them, and so for only part of a warp to work on DX.
  const int64_t warps = ceil_div(plan.items * ceil_div(plan.rows, 4) * ceil_div(k, 4), 32);
  const double products =
      4 / static_cast<double>(slices) + static_cast<double>(warps * (n + 4)) / (plan.items * plan.rows);
  const double row = staging(G, p.n) + staging(X, p.k) + staging(DX, p.k) + 13.4 * products * words_of(p.dtype);
  const auto stretches = static_cast<double>(plan.stretches);
  const double block = 830 + 3.4 * static_cast<double>(k * n) + row * static_cast<double>(count(p.m)) / stretches;
  const double cycles = block * (2.4 + static_cast<double>(count(p.batch)) * stretches / target.processors);
  // Short matrices that alternate with those of other blocks are fetched in scraps, and large ones at full speed.
  const bool alternates = p.m.size() > 1 && least_stride(p.batch, G) < p.m[1].stride[G] && p.m[0].size <= 256;
  const bool streams = first(p.m).size >= 64 && k >= 8;
  return (alternates ? 1.45 : streams ? 0.93 : 1.1) * cost_of(plan, cycles, target) - 1.4;
}

std::optional<Plan> plan_wgmma(const Gradients& p, const Target& target) {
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

  Plan plan{Route::wgmma, p};
  plan.items = target.processors;
  // The split that finishes soonest, counting a few steps for the start and end of each stretch.
  const auto time = [&](int64_t parts) {
    return ceil_div(items * parts, plan.items) * (ceil_div(steps, parts) + 2) + (parts > 1 ? 4 : 0);
  };
  int64_t best = 1;
  for (int64_t waves = 1; waves <= 4; ++waves) {
    const int64_t parts = std::max<int64_t>(1, std::min({waves * plan.items / items, most_stretches(p), steps / 2}));
    if (time(parts) < time(best)) best = parts;
  }
  use_stretches(plan, best);
  plan.microseconds = estimate_wgmma(plan, target);
  return plan;
}

std::optional<Plan> plan_tiny(const Gradients& p, const Target& target) {
  const int64_t m = first(p.m).size;
  const int64_t n = count(p.n);
  const int64_t k = count(p.k);
  const int64_t sharers = count(rest(p.m));
  if (p.has_bias || (p.dtype != Dtype::f32 && p.dtype != Dtype::f64) || count(p.m) < 64) return std::nullopt;
  if (ceil_div(k, 4) * ceil_div(n, 4) > kTinyThreads || p.batch.size() + p.m.size() > kMaxRank) return std::nullopt;
  const int64_t matrices = count(p.batch);

  const auto passing = [&](int64_t rows) { return padded_area(rows, n) + padded_area(rows, k); };
  const int64_t room = tiny_elements(p.dtype) - padded_area(k, n);
  Plan plan{Route::tiny, p};
  if (passing(m) <= room) {
    plan.rows = static_cast<int>(m);
    plan.items = static_cast<int>(std::min(room / passing(m), sharers));
  } else {
    const int64_t most = room / ((n | 1) + (k | 1)) - 1;
    if (most < 8) return std::nullopt;
    plan.rows = static_cast<int>(std::min(most / 8 * 8, round_up(ceil_div(m, ceil_div(m, most)), 8)));
  }
  const int64_t portions = ceil_div(sharers, plan.items) * ceil_div(m, plan.rows);
  if (portions > INT32_MAX) return std::nullopt;
  // Several waves of blocks, each of which leaves far less than it reads.
  const int64_t least = ceil_div(8 * k * n, plan.items * passing(plan.rows));
  const int64_t parts =
      std::min({ceil_div(int64_t{32} * target.processors, matrices), ceil_div(portions, least), most_stretches(p)});
  use_stretches(plan, ceil_div(portions, ceil_div(portions, parts)));
  plan.microseconds = estimate_tiny(plan, target);
  return plan;
}

}  // namespace

Layout::Layout(const Gradients& p, int64_t stretches)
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
    y_buffers = static_cast<int>(ceil_div(stages - 1, steps / stretches)) + 1;
    memory =
        Memory::of(stages, stages * (n_blocks + k_blocks) + y_buffers * n_blocks * k_blocks, p.has_bias, skewed, 1);
  }
}

std::optional<Plan> plan(Gradients p, const Target& target) {
  // A small problem costs only its launches, and these kernels are slow to start.
  const bool large =
      count(p.batch) * count(p.m) * (count(p.n) + count(p.k)) + count(p.batch) * count(p.n) * count(p.k) >= 1 << 17;
  if (!target.cuda || (target.routes != Routes::kernels && (target.routes != Routes::all || !large)))
    return std::nullopt;
  for (Axes<5>* group : {&p.batch, &p.m, &p.n, &p.k}) *group = collapse(std::move(*group), G);
  // The longer side passes by, and the shorter one stays.
  const bool transposed = !p.has_bias && (p.n.size() > 1 || (p.m.size() <= 1 && count(p.n) > count(p.m)));
  if (transposed) p.transpose();
  if (p.n.size() > 1 || p.batch.size() + 2 > kMaxRank || p.m.size() > kMaxRank || (p.has_bias && !p.batch.empty()))
    return std::nullopt;
  std::optional<Plan> chosen = plan_wgmma(p, target);
  if (!chosen) chosen = plan_tiny(p, target);
  if (chosen) chosen->transposed = transposed;
  return chosen;
}

Summary summarize(const Plan& plan) {
  Gradients p = plan.core;
  if (plan.transposed) p.transpose();
  const auto [for_dy, for_bias] = partial_elements(plan);
  Summary summary{name_of(plan.route),
                  "batch=" + describe(p.batch) + " m=" + describe(p.m) + " n=" + describe(p.n) + " k=" + describe(p.k),
                  0, (for_dy + for_bias) * size_of(accumulator(p.dtype))};
  if (plan.stretches > 1) summary.detail += ", " + std::to_string(plan.stretches) + " partial sums";
  return summary;
}

}  // namespace strided::gemm::joint
