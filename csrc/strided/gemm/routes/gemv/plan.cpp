// Plans for the gemv route: which way its vectors lie, the axis of a thread's results, and how many share a sum.
#include "strided/gemm/routes/gemv/plan.h"

#include "strided/gemm/cost.h"
#include "strided/gemm/search.h"

namespace strided::gemm::gemv {
namespace {

// With a matrix on both sides, every result reads its terms from the cache anew. Other routes stage longer sums.
constexpr int64_t kMostTermsOfMatrices = 16;

// The threads that a multiprocessor holds at a time, and the terms that each of those has in flight.
constexpr int kResidentThreads = 1024;
int terms_in_flight(const Plan& plan) { return plan.form == Form::dot ? 1 : plan.per_thread == 1 ? 4 : 2; }

double estimate(const Plan& plan, const Target& target) {
  const Product& p = plan.core;
  const auto& costs = target.profile().gemv;
  const bool dots = plan.form == Form::dot;
  const int64_t width = size_of(p.dtype), per_vector = kVectorBytes / width;
  const Axis<3> sum = first(in_vectors(p.k, dots ? per_vector : 1));
  const Runs<3> runs = plan.runs();
  const auto touched = [&](const Axes<3>& axes, int operand, int bytes) {
    return footprint(project(axes, operand), width, bytes);
  };
  const int64_t warp_lanes = std::clamp(32 / plan.adjacent, 1, plan.lanes);
  const Axes<3> warp = join(covered_by(32 / warp_lanes, runs.starts), {{warp_lanes, sum.stride}});
  const Axes<3> block = join(covered_by(kThreads / plan.lanes, runs.starts), {{runs.longer, runs.step}, sum});

  const auto loading = [&](int operand) {
    const double loads = runs.step.at(operand) == 0 ? 1 : plan.per_thread;
    return loads * (costs.load_cycles + costs.load_line_cycles * touched(warp, operand, kLine));
  };
  const double products = (is_half(p.dtype) ? costs.half_vector_cycles : costs.wide_vector_cycles) * plan.per_thread;
  const int64_t terms = ceil_div(sum.size, plan.lanes);
  const double per_warp = costs.warp_cycles + static_cast<double>(terms) * (loading(A) + loading(B) + products) +
                          costs.merge_cycles * log2_of(plan.lanes) +
                          costs.store_sector_cycles * runs.longer * touched(warp, C, kSector);
  const auto blocks = static_cast<double>(ceil_div(count(runs.starts), kThreads / plan.lanes));
  const double lines = touched(block, A, kLine) + touched(block, B, kLine);
  const double issuing =
      (per_warp * kThreads / 32 + costs.block_line_cycles * lines) * std::ceil(blocks / target.processors);
  // A thread of the dot form waits for each of its addends in turn.
  const int64_t for_addends = !p.adds_a_matrix() ? 0 : dots ? ceil_div(runs.longer, plan.lanes) : 1;
  const double waiting = costs.round_cycles *
                         static_cast<double>(ceil_div(terms, terms_in_flight(plan)) + for_addends) *
                         std::ceil(blocks * kThreads / (kResidentThreads * target.processors));
  const double bytes = costs.bytes_factor * bytes_moved(p, p.batch, target);
  return kernel_cost(std::max(issuing, waiting), bytes, target) - costs.head_start_us + fp64_cost(p, target) +
         finishing_cost(plan, target);
}

void consider(Plan plan, const Target& target, std::optional<Plan>& best) {
  plan.microseconds = estimate(plan, target);
  keep_faster(best, plan);
}

// A run goes down the rows of a matrix, which share B, or along the outermost axis, which leaves a warp's rows
// together.
void try_dots(Plan plan, const Target& target, std::optional<Plan>& best) {
  const Product& p = plan.core;
  const int per_vector = static_cast<int>(kVectorBytes / size_of(p.dtype));
  if (!takes_vectors(p, p.k, p.m, A, per_vector) || !takes_vectors(p, p.k, p.n, B, per_vector)) return;
  plan.form = Form::dot;
  plan.per_thread = kRun;
  const auto most_lanes = static_cast<int>(std::min<int64_t>(32, next_power_of_two(count(p.k) / per_vector)));
  for (plan.along = 0; plan.along < choices(plan.order); ++plan.along) {
    if (plan.along + 1 < plan.order.size() && plan.order[plan.along].stride[B] != 0) continue;
    for (plan.lanes = most_lanes; plan.lanes >= std::min(most_lanes, 8); plan.lanes /= 2) consider(plan, target, best);
  }
}

void try_axpys(Plan plan, const Target& target, std::optional<Plan>& best) {
  const Product& p = plan.core;
  const int per_vector = static_cast<int>(kVectorBytes / size_of(p.dtype));
  if (first(plan.order).stride[B] != 0 || !takes_vectors(p, plan.order, p.k, A, per_vector) ||
      !takes_vectors(p, plan.order, {}, C, per_vector))
    return;
  plan.form = Form::axpy;
  plan.order = in_vectors(plan.order, per_vector);
  // Adjacent threads read at least a cache line of a row, where it has one.
  const auto row = static_cast<int>(std::min<int64_t>(kThreads, next_power_of_two(plan.order[0].size)));
  const int most_lanes = kThreads / std::min(row, kLine / kVectorBytes);
  for (plan.lanes = 1; plan.lanes <= most_lanes && (plan.lanes == 1 || plan.lanes <= count(p.k) / 4); plan.lanes *= 2) {
    plan.adjacent = std::min(row, kThreads / plan.lanes);
    consider(plan, target, best);
  }
  plan.lanes = plan.adjacent = 1;
  plan.per_thread = kRun;
  for (plan.along = 1; plan.along < plan.order.size(); ++plan.along) {
    if (plan.order[plan.along].stride[A] == 0) consider(plan, target, best);
  }
}

std::optional<Plan> make_plan(const Request& request) {
  const Product& product = request.problem;
  const Target& target = request.target;
  if (!target.cuda || is_complex(product.dtype) || product.k.size() > 1) return std::nullopt;
  const bool has_vector = std::min(count(product.m), count(product.n)) == 1;
  if (!request.forced && !has_vector && count(product.k) > kMostTermsOfMatrices) return std::nullopt;
  Plan plan;
  plan.core = product;
  plan.core.demote_bias();
  plan.order = collapse(join(join(product.n, product.m), product.batch), C);
  const Axes<3> all = join(plan.order, product.k);
  // The kernels count in 32 bits, and their last block overhangs the result.
  if (plan.order.size() > kRank || std::max({reach(all, A), reach(all, B), reach(all, C)}) > INT32_MAX / 2)
    return std::nullopt;

  std::optional<Plan> best;
  for (const bool transposed : {false, true}) {
    plan.transposed = transposed;
    if (transposed) {
      plan.core.transpose();
      swap_operands(plan.order);
    }
    if (count(plan.core.m) >= count(plan.core.n)) try_dots(plan, target, best);
    try_axpys(plan, target, best);
  }
  return best;
}

}  // namespace

const Route kRoute = Route::of<make_plan, STRIDED_KERNEL(run)>("gemv", Role::challenger);

}  // namespace strided::gemm::gemv
