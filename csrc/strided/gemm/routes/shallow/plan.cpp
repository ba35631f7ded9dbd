// Plans for the shallow route: the axis that a thread's results lie along, and how many it takes.
#include "strided/gemm/routes/shallow/plan.h"

#include "strided/gemm/cost.h"
#include "strided/gemm/search.h"

namespace strided::gemm::shallow {
namespace {

constexpr int kBlock = 256;

// A block comes back to its operands' cache lines for every term, and the L1 cache keeps this many for it.
// Missing it costs little with one or two terms, but can make a longer sum five times slower.
constexpr double kMostLines = 256;

// The extra rounds that the first warp's load takes because different words of it lie in one bank of the L1 cache.
double bank_conflicts(const Axes<4>& starts, int operand, int64_t width) {
  const int64_t word = std::max<int64_t>(width, 4), banks = kLine / word;
  std::array<int64_t, 32> words{};
  for (int thread = 0; thread < 32; ++thread) words.at(thread) = offsets_at(starts, thread).at(operand) * width / word;
  std::sort(words.begin(), words.end());
  const int64_t distinct = std::unique(words.begin(), words.end()) - words.begin();
  std::array<int64_t, 32> in_bank{};
  for (int64_t i = 0; i < distinct; ++i) ++in_bank.at(words.at(i) % banks);
  return static_cast<double>(*std::max_element(in_bank.begin(), in_bank.end()) - ceil_div(distinct, banks));
}

// Nothing where the cache would not hold a block's lines for a longer sum.
std::optional<double> estimate(const Plan& plan, const Request& request) {
  const Target& target = request.target;
  const Product& p = plan.core;
  const int64_t width = size_of(p.dtype);
  const auto touched = [&](const Axes<3>& axes, int operand, int bytes) {
    return footprint(project(axes, operand), width, bytes);
  };
  const Runs<3> runs = plan.runs();
  const Axes<3> warp = covered_by(32, runs.starts);
  const Axes<3> block = join(covered_by(kBlock, runs.starts), {{runs.longer, runs.step}});
  const double lines = touched(join(block, p.k), A, kLine) + touched(join(block, p.k), B, kLine);
  const bool misses = lines > kMostLines;
  if (misses && count(p.k) > 2 && !request.forced) return std::nullopt;

  const auto terms = static_cast<double>(count(p.k));
  const double run = compiled_run(runs.longer, width);
  const auto& costs = target.profile().shallow;
  const auto loading = [&](int operand) {
    // The first rounds are hidden by the load's other instructions.
    const double hidden = target.profile().device.hidden_bank_conflicts;
    const double conflicts = std::max(0.0, bank_conflicts(runs.starts, operand, width) - hidden);
    return costs.load_cycles + costs.load_word_cycles * words_of(p.dtype) +
           costs.load_line_cycles * touched(warp, operand, kLine) + conflicts;
  };
  const double per_warp = terms * (run * loading(A) + (runs.step[B] == 0 ? 1 : run) * loading(B)) +
                          costs.store_line_cycles * run * touched(warp, C, kLine) +
                          costs.store_sector_cycles * runs.longer * touched(warp, C, kSector);
  const double blocks = static_cast<double>(count(runs.starts)) / kBlock;
  const double cycles = (per_warp * kBlock / 32 + costs.block_line_cycles * lines) * blocks / target.processors;

  const Axes<3> all = join(plan.order, p.k);
  const double written = touched(plan.order, C, kSector);
  const double written_in_part = std::max(0.0, blocks * touched(block, C, kSector) - written);
  const double sectors = touched(all, A, kSector) + touched(all, B, kSector) + costs.whole_sector_factor * written +
                         costs.partial_sector_factor * written_in_part;
  return (misses ? costs.cache_miss_factor : 1) * kernel_cost(cycles, kSector * sectors, target) - costs.head_start_us +
         costs.term_us * terms + fp64_cost(p, target);
}

std::optional<Plan> make_plan(const Request& request) {
  const Product& product = request.problem;
  const Target& target = request.target;
  if (!target.cuda || product.addend != Addend::none || product.k.size() > 1) return std::nullopt;
  // Staging pays for longer sums, and compact starts sooner on few results.
  if (!request.forced && (count(product.k) > 24 || product.outputs() < 1 << 15)) return std::nullopt;
  const Axes<3> results = collapse(join(join(product.n, product.m), product.batch), C);
  const Axes<3> all = join(results, product.k);
  const int64_t width = size_of(product.dtype);
  if (results.size() > kRank || count(product.k) > INT32_MAX ||
      std::max({reach(all, A), reach(all, B), reach(all, C)}) > UINT32_MAX / width)
    return std::nullopt;

  std::optional<Plan> best;
  for (size_t along = 0; along < choices(results); ++along) {
    Plan plan;
    plan.core = product;
    plan.order = results;
    plan.along = along;
    // An operand that stays put along the run is read once, if it is B.
    plan.transposed = !results.empty() && results[along].stride[A] == 0;
    if (plan.transposed) {
      plan.core.transpose();
      swap_operands(plan.order);
    }
    for (const int per_thread : {longest_run(width), longest_run(width) / 2}) {
      plan.per_thread = per_thread;
      if (const auto time = estimate(plan, request)) {
        plan.microseconds = *time;
        keep_faster(best, plan);
      }
    }
  }
  return best;
}

}  // namespace

const Route kRoute = Route::of<make_plan, STRIDED_KERNEL(run)>("shallow", Role::challenger);

}  // namespace strided::gemm::shallow
