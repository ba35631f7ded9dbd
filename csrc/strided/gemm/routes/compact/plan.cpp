// Plans for the compact route: which way its threads lie, and how many share a sum.
#include "strided/gemm/routes/compact/plan.h"

#include <cmath>

#include "strided/gemm/cost.h"
#include "strided/gemm/search.h"

namespace strided::gemm::compact {
namespace {

// The cache lines that the first warp touches in one access to an operand.
int lines_touched(const Plan& plan, int operand) {
  const Lanes outputs = first_offsets(plan.order, operand);
  const Lanes terms = first_offsets(plan.core.k, operand);
  const int adjacent_bits = log2_of(plan.adjacent);
  const int bits = adjacent_bits + log2_of(plan.lanes);
  Lanes offsets{};
  for (int thread = 0; thread < 32; ++thread) {
    offsets[thread] = outputs[thread >> bits << adjacent_bits | (thread & (plan.adjacent - 1))] +
                      terms[thread >> adjacent_bits & (plan.lanes - 1)];
  }
  return pieces_touched(offsets, size_of(plan.core.dtype), kLine);
}

// A longer run depends on what the caches keep, which the estimate does not model, so it has to win by more. Most of
// all against the tensor cores, until the sum is so long that they need a second kernel to add its parts.
double margin_of(const Product& p, double time, const Margins& margins) {
  const RampMargin& half = count(p.k) <= 1024 ? margins.compact_half : margins.compact_long_half;
  const RampMargin& margin = is_half(p.dtype) && count(p.k) > 64 ? half : margins.compact;
  return margin.share * std::max(0.0, time - margin.above_us);
}

// A warp touches `lines` cache lines to read a term, and `written` to write its results.
double estimate(const Plan& plan, double lines, double written, double bytes, const Request& request) {
  const Target& target = request.target;
  const Product& p = plan.core;
  const auto rounds = static_cast<double>(ceil_div(count(p.k), int64_t{plan.lanes} * kInFlight));
  const auto blocks = static_cast<double>(ceil_div(p.outputs() * plan.lanes, kThreads));
  const auto& costs = target.profile().compact;
  const double term =
      std::max(lines, p.k.size() > 1 ? costs.nested_term_cycles : costs.flat_term_cycles) + words_of(p.dtype) - 1;
  const double warp = costs.warp_cycles + costs.merge_cycles * log2_of(plan.lanes) +
                      costs.written_line_cycles * written + rounds * kInFlight * term;
  const double cycles =
      costs.round_cycles * (rounds - 1) + warp * (kThreads / 32.0) * std::ceil(blocks / target.processors);
  // It starts sooner than other kernels, and in a backward pass two products share that start.
  const double time =
      (is_half(p.dtype) ? 1 : costs.wide_type_factor) * kernel_cost(cycles, bytes, target) - costs.head_start_us;
  return time + (request.forced ? 0 : margin_of(p, time, target.profile().margins)) + fp64_cost(p, target) +
         finishing_cost(plan, target);
}

std::optional<Plan> make_plan(const Request& request) {
  const Product& product = request.problem;
  const Target& target = request.target;
  const Axes<3> outputs = collapse(join(join(product.n, product.m), product.batch), C);
  const int64_t terms = count(product.k);
  if (!target.cuda || outputs.size() > kResultRank || product.k.size() > kSumRank) return std::nullopt;
  // Other routes win well below these: every term is read from the cache anew, and a sum stays within one block.
  constexpr int64_t kMostTerms = int64_t{1} << 25;
  constexpr int64_t kLongestSum = int64_t{8} * kThreads * kInFlight;
  if (terms > kLongestSum || terms > kMostTerms / product.outputs()) return std::nullopt;
  const Axes<3> all = join(outputs, product.k);
  if (std::max({reach(all, A), reach(all, B), reach(all, C)}) > INT32_MAX) return std::nullopt;

  const double bytes = bytes_moved(product, product.batch, target);
  std::optional<Plan> best;
  Plan plan;
  plan.core = product;
  // The epilogue takes an offset in the result modulo the length of a row.
  if (!has_unit_columns(product) || product.bias_stride != 0 || reach(outputs, C) != product.outputs())
    plan.core.demote_bias();
  const auto most_lanes = static_cast<int>(std::min<int64_t>(kThreads, next_power_of_two(ceil_div(terms, kInFlight))));
  for (size_t lead = 0; lead < choices(outputs); ++lead) {
    plan.order = outputs;
    lead_with(plan.order, lead);
    for (plan.lanes = most_lanes; plan.lanes >= std::max(most_lanes / 8, 1); plan.lanes /= 2) {
      for (const int adjacent : {32, 4, 1}) {
        if (estimate(plan, 2, 1, bytes, request) >= least_so_far(request, best)) break;
        plan.adjacent = std::min(adjacent, kThreads / plan.lanes);
        plan.microseconds =
            estimate(plan, lines_touched(plan, A) + lines_touched(plan, B), lines_touched(plan, C), bytes, request);
        keep_faster(best, plan);
      }
    }
  }
  return best;
}

}  // namespace

const Route kRoute = Route::of<make_plan, STRIDED_KERNEL(run)>("compact", Role::challenger);

}  // namespace strided::gemm::compact
