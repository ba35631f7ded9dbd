#include "strided/gemm/fused/routes/tiny/plan.h"

#include "strided/gemm/cost.h"

namespace strided::gemm::fused::tiny {
namespace {

double estimate(const Plan& plan, const Target& target) {
  const Gradients& p = plan.core;
  const int64_t n = count(p.n);
  const int64_t k = count(p.k);
  const auto& costs = target.profile().gradients.tiny;
  // An operand whose rows are not gapless is staged an element at a time.
  const auto staging = [&](int operand, const Axes<5>& columns) {
    const bool span =
        is_span(plan.items > 1 ? rest(p.m) : Axes<5>{}, {plan.rows, first(p.m).stride}, first(columns), operand);
    return static_cast<double>(count(columns)) * (span ? costs.stage_contiguous_cycles : costs.stage_strided_cycles);
  };
  const int64_t k_slices = kThreads / (ceil_div(k, 4) * ceil_div(n, 4));
  // Long rows of G leave room for few of them, and so for only part of a warp to work on DX.
  const int64_t warps = ceil_div(plan.items * ceil_div(plan.rows, 4) * ceil_div(k, 4), 32);
  const double products =
      4 / static_cast<double>(k_slices) + static_cast<double>(warps * (n + 4)) / (plan.items * plan.rows);
  const double row =
      staging(G, p.n) + staging(X, p.k) + staging(DX, p.k) + costs.product_cycles * products * words_of(p.dtype);
  const auto splits = static_cast<double>(plan.splits);
  const double block = costs.block_cycles + costs.element_cycles * static_cast<double>(k * n) +
                       row * static_cast<double>(count(p.m)) / splits;
  const double cycles =
      block * (costs.latency_blocks + static_cast<double>(count(p.batch)) * splits / target.processors);
  // Short matrices that alternate with those of other blocks are fetched in small pieces, and large ones at full speed.
  const bool alternates = p.m.size() > 1 && least_stride(p.batch, G) < p.m[1].stride[G] && p.m[0].size <= 256;
  const bool streams = first(p.m).size >= 64 && k >= 8;
  return (alternates ? costs.interleaved_factor
          : streams  ? costs.streaming_factor
                     : costs.usual_factor) *
             cost_of(plan, cycles, target) -
         costs.head_start_us;
}

std::optional<Plan> make_plan(const Request& request) {
  const Gradients& p = request.problem;
  const Target& target = request.target;
  const int64_t m = first(p.m).size;
  const int64_t n = count(p.n);
  const int64_t k = count(p.k);
  const int64_t sharers = count(rest(p.m));
  if (p.has_bias || (p.dtype != Dtype::f32 && p.dtype != Dtype::f64) || count(p.m) < 64) return std::nullopt;
  if (ceil_div(k, 4) * ceil_div(n, 4) > kThreads || p.batch.size() + p.m.size() > kMaxRank) return std::nullopt;
  const int64_t matrices = count(p.batch);

  const auto passing = [&](int64_t rows) { return padded_area(rows, n) + padded_area(rows, k); };
  const int64_t room = tiny_elements(p.dtype) - padded_area(k, n);
  Plan plan;
  plan.core = p;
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
      std::min({ceil_div(int64_t{32} * target.processors, matrices), ceil_div(portions, least), most_splits(p)});
  use_splits(plan, ceil_div(portions, ceil_div(portions, parts)));
  plan.microseconds = estimate(plan, target);
  return plan;
}

}  // namespace

const Route kRoute = Route::of<make_plan, STRIDED_KERNEL(run)>("tiny", Role::baseline);

}  // namespace strided::gemm::fused::tiny
