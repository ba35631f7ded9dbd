#include "strided/linalg/trsm/routes/panels/plan.h"

namespace strided::trsm::panels {
namespace {

std::optional<Plan> make_plan(const Request& request) {
  if (!suits_kernels(request)) return std::nullopt;
  const Target& target = request.target;
  const System& s = request.problem;
  const int64_t width = size_of(s.dtype);
  const int64_t n = round_up(s.order(), kPanel);
  const int64_t total = count(s.columns);
  const auto bytes = [&](int64_t columns) { return n * (panel_pitch(columns) + int64_t{2} * kPanel + 1) * width; };
  const auto blocks = [&](int64_t columns) { return count(s.batch) * ceil_div(total, columns); };
  // A wide tile reads the matrix fewer times; a narrow one makes more blocks and fits more of them at once.
  int64_t columns = total == 1 ? 1 : std::clamp<int64_t>(next_power_of_two(total), 4, 128);
  while (columns > 16 && (bytes(columns) > int64_t{56} * 1024 || 4 * blocks(columns) < int64_t{3} * target.processors))
    columns /= 2;
  // While the GPU has room, each column is finished sooner by a block of its own.
  if (blocks(1) <= int64_t{n > 256 ? 1 : 2} * target.processors) columns = 1;

  // Past order 256, with enough columns to occupy the GPU, a matrix product does the bulk of the work faster.
  const int64_t limit = target.shared_bytes - 4096;
  const bool fills_gpu = n > 256 && columns >= 16 && blocks(columns) >= target.processors / 2;
  // With wider elements substitution is bound by arithmetic, and the product wins at lower orders too.
  const bool compute_bound = width >= 8 && n > 64 && total * width >= 512 &&
                             count(s.batch) * total * width >= int64_t{n > 128 ? 64 : 128} * 1024;
  // One block reads a large matrix slowly, and the product between two halves uses the whole GPU.
  const bool too_few_blocks = n * width > 2048 && 4 * blocks(columns) < target.processors;
  const bool may_block = !request.forced && target.named != &blocked::kRoute;
  if (bytes(columns) > limit || (may_block && (fills_gpu || compute_bound || too_few_blocks))) return std::nullopt;
  Plan plan;
  plan.core = s;
  plan.columns = static_cast<int>(columns);
  plan.threads = static_cast<int>(std::clamp<int64_t>(next_power_of_two(std::max(n, n * columns / 32)), 64, 256));
  // With a multiprocessor to itself, a block hides its own waits only by being large.
  if (n >= 256 && blocks(columns) <= target.processors) plan.threads = 512;
  plan.threads = std::max(plan.threads, plan.columns);
  // Two offsets for each column, the tile, the diagonal's reciprocals, and two panels.
  plan.shared_bytes = 16 * columns + (n * (panel_pitch(columns) + 1) + int64_t{2} * kPanel * (n + 4)) * width;
  return plan;
}

}  // namespace

const Route kRoute = Route::of<make_plan, STRIDED_KERNEL(run)>("panels", Role::baseline);

}  // namespace strided::trsm::panels
