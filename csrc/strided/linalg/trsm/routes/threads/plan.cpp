#include "strided/linalg/trsm/routes/threads/plan.h"

namespace strided::trsm::threads {
namespace {

// Sized so that several blocks share a multiprocessor, and some load while others compute.
constexpr int64_t kStagedBytes = int64_t{36} * 1024;

int64_t elements_of(int64_t n, int64_t columns, int64_t sides) {
  return n * (n | 1) + sides * std::max((n | 1) * columns, n * (columns | 1));
}

// Longer systems, whose columns all go in one block.
std::optional<Plan> plan_whole_systems(const Request& request) {
  const System& s = request.problem;
  const int64_t columns = count(s.columns);
  if (s.columns.size() > 1 || s.order() > 128 || columns > kThreads) return std::nullopt;
  // A thread has a whole column, so there must be many, and enough in each block.
  const bool fills = s.order() <= (size_of(s.dtype) == 4 ? 40 : 24) && columns >= 4 && !is_complex(s.dtype) &&
                     count(s.batch) * columns >= int64_t{4} * kThreads * request.target.processors;
  if (!fills && !request.forced) return std::nullopt;
  Plan plan;
  plan.core = s;
  plan.fused = s.wants_gradient;
  plan.columns = static_cast<int>(columns);
  const int64_t bytes = elements_of(s.order(), columns, plan.fused ? 3 : 2) * size_of(s.dtype);
  plan.items = static_cast<int>(std::max<int64_t>(1, std::min(kThreads / columns, kStagedBytes / bytes)));
  plan.shared_bytes = plan.items * bytes + 16 * size_of(s.dtype);
  return plan;
}

std::optional<Plan> make_plan(const Request& request) {
  if (!suits_kernels(request)) return std::nullopt;
  const Target& target = request.target;
  System s = request.problem;
  const int64_t n = s.order();
  const int64_t width = size_of(s.dtype);
  if (n > (width == 4 ? 32 : 16)) return plan_whole_systems(request);
  if (s.columns.size() > 1) {
    // Only one axis can be staged as columns. The others re-read the matrix, which must not outweigh them.
    if (2 * s.columns[0].size < n) return std::nullopt;
    s.batch = collapse(join(rest(s.columns), s.batch), X);
    s.columns.resize(1);
    if (s.batch.size() > kMaxRank) return std::nullopt;
  }
  const int64_t columns = count(s.columns);
  // A few blocks would take as long as fetching their unrolled code, and that of panels is shorter.
  const bool few_blocks =
      count(s.batch) <= target.processors && count(s.batch) * columns <= int64_t{48} * target.processors;
  if (few_blocks && (n > 16 || columns > 96)) return std::nullopt;
  const int64_t budget = kStagedBytes / width;
  const auto footprint = [&](int64_t c, int64_t sides) { return elements_of(n, c, sides); };
  Plan plan;
  plan.core = s;
  const bool fusable = s.wants_gradient && request.problem.columns.size() <= 1;
  // With few systems, the threads that would form one gradient are too few for many columns.
  const bool too_few_threads =
      n <= 16 && columns >= std::max<int64_t>(64, 8 * n) && count(s.batch) <= target.processors;
  plan.fused = fusable && !too_few_threads && columns <= 128 && footprint(columns, 3) <= budget;
  const int64_t one = footprint(std::min(columns, budget), plan.fused ? 3 : 2);
  const auto piece = [&](int64_t sides) {
    const int64_t most = (budget - n * (n | 1)) / (sides * (n | 1)) - 1;
    return static_cast<int>(std::min<int64_t>(512, most - most % (most > kThreads ? kThreads : 32)));
  };
  // A partial gradient per block must be small beside the block's columns. For complex types, and for few columns, a
  // separate product is faster.
  const bool worth_partials = !is_complex(s.dtype) && count(s.batch) * columns >= 8192;
  if (fusable && !plan.fused && worth_partials && n <= 16 && piece(3) >= 8 * n) {
    plan.fused = true;
    plan.columns = piece(3);
    plan.partial_gradients = ceil_div(columns, plan.columns);
    const int64_t thread_tiles = ceil_div(n, 4) * ceil_div(n, 4);
    plan.k_slices = static_cast<int>(
        next_power_of_two(std::min({int64_t{32}, kThreads / thread_tiles, plan.columns / (n | 1)}) + 1) / 2);
  } else if (one <= budget) {
    const int64_t spread = ceil_div(count(s.batch), int64_t{2} * target.processors);
    const int64_t round = std::max<int64_t>(1, kThreads / columns);
    int64_t items = std::min({budget / one, spread, 2 * round});
    if (items > 4) items -= items % (items > round ? round : 4);
    plan.items = static_cast<int>(items);
    plan.columns = static_cast<int>(columns);
    // Thread tiles of 4x4 would leave the gradient to a few threads.
    if (items * ceil_div(n, 4) * ceil_div(n, 4) <= 64) plan.thread_tile = 1;
  } else {
    plan.columns = piece(2);
  }
  return plan;
}

}  // namespace

const Route kRoute = Route::of<make_plan, STRIDED_KERNEL(run)>("threads", Role::baseline);

}  // namespace strided::trsm::threads
