// Plans for the compact route: which way its threads lie, and how many share a sum.
#include <cmath>

#include "strided/gemm/cost.h"
#include "strided/gemm/search.h"

namespace strided::gemm {
namespace {

// The cache lines that the first warp touches in one access to an operand.
int64_t lines_touched(const Plan& plan, int operand) {
  std::array<int64_t, 32> lines{};
  for (int thread = 0; thread < 32; ++thread) {
    const int64_t output = thread / (plan.items * plan.lanes) * plan.items + thread % plan.items;
    const int64_t term = thread / plan.items % plan.lanes;
    const int64_t offset = offsets_at(plan.order, output % plan.core.outputs())[operand] +
                           offsets_at(plan.core.k, term % count(plan.core.k))[operand];
    lines.at(thread) = offset * size_of(plan.core.dtype) / 128;
  }
  std::sort(lines.begin(), lines.end());
  return std::unique(lines.begin(), lines.end()) - lines.begin();
}

// A longer run depends on what the caches keep, which the estimate does not model, so it has to win by more. Most of
// all against the tensor cores, until the sum is so long that they need a second kernel to add its parts.
double margin_of(const Product& p, double time) {
  if (!is_half(p.dtype) || count(p.k) <= 64) return 0.2 * std::max(0.0, time - 5);
  return count(p.k) <= 1024 ? 0.9 * std::max(0.0, time - 2.5) : 0.45 * std::max(0.0, time - 5);
}

double estimate(const Plan& plan, double bytes, const Target& target) {
  const Product& p = plan.core;
  const auto rounds = static_cast<double>(ceil_div(count(p.k), int64_t{plan.lanes} * kCompactInFlight));
  const auto blocks = static_cast<double>(ceil_div(p.outputs() * plan.lanes, kCompactThreads));
  const auto lines = static_cast<double>(lines_touched(plan, A) + lines_touched(plan, B));
  const double term = std::max(lines, p.k.size() > 1 ? 7.0 : 3.5) + words_of(p.dtype) - 1;
  const double warp =
      35 + 3 * log2_of(plan.lanes) + 2 * static_cast<double>(lines_touched(plan, C)) + rounds * kCompactInFlight * term;
  const double cycles = 700 * (rounds - 1) + warp * (kCompactThreads / 32.0) * std::ceil(blocks / target.processors);
  // It starts sooner than other kernels, and in a backward pass two products share that start.
  constexpr double kHeadStart = 2.4;
  const double time = (is_half(p.dtype) ? 1 : 1.1) * kernel_cost(cycles, bytes, target) - kHeadStart;
  return time + margin_of(p, time) + finishing_cost(plan, target);
}

}  // namespace

std::optional<Plan> plan_compact(const Product& product, const Target& target) {
  const Axes<3> outputs = collapse(join(join(product.n, product.m), product.batch), C);
  const int64_t terms = count(product.k);
  if (!target.cuda || outputs.size() > kCompactResultRank || product.k.size() > kCompactSumRank) return std::nullopt;
  // Other routes win well below these: every term is read from the cache anew, and a sum stays within one block.
  constexpr int64_t kMostTerms = int64_t{1} << 25;
  constexpr int64_t kLongestSum = int64_t{8} * kCompactThreads * kCompactInFlight;
  if (terms > kLongestSum || terms > kMostTerms / product.outputs()) return std::nullopt;
  const Axes<3> all = join(outputs, product.k);
  if (std::max({reach(all, A), reach(all, B), reach(all, C)}) > INT32_MAX) return std::nullopt;

  const double bytes = bytes_moved(product, product.batch);
  std::optional<Plan> best;
  Plan plan;
  plan.route = Route::compact;
  plan.core = product;
  const auto most_lanes =
      static_cast<int>(std::min<int64_t>(kCompactThreads, next_power_of_two(ceil_div(terms, kCompactInFlight))));
  for (size_t lead = 0; lead < choices(outputs); ++lead) {
    plan.order = outputs;
    lead_with(plan.order, lead);
    for (plan.lanes = most_lanes; plan.lanes >= std::max(most_lanes / 8, 1); plan.lanes /= 2) {
      for (const int items : {32, 4, 1}) {
        plan.items = std::min(items, kCompactThreads / plan.lanes);
        plan.microseconds = estimate(plan, bytes, target);
        keep_faster(best, plan);
      }
    }
  }
  return best;
}

}  // namespace strided::gemm
