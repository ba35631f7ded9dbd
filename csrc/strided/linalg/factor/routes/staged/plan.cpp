#include "strided/linalg/factor/routes/staged/plan.h"

namespace strided::factor::staged {
namespace {

// Sized so that several blocks share a multiprocessor, and some load while others compute.
constexpr int64_t kStagedBytes = int64_t{24} * 1024;

// The elements that one item has in shared memory, by operand.
std::array<int64_t, 5> areas(const Problem& p, int64_t columns, bool fused) {
  const int64_t n = p.order();
  const int64_t square = n * (n | 1);
  const int64_t sides = std::max((n | 1) * columns, n * (columns | 1));
  const int64_t pivots = ceil_div(n, size_of(p.dtype));
  switch (p.operation) {
    case Operation::cholesky:
      return {square, 0, 0, 0, 0};
    case Operation::cholesky_grad:
      return {square, square, 0, 0, 0};
    case Operation::cholesky_solve:
      // B's place later holds X Y^T + Y X^T, and Y's holds DM.
      return {square, fused ? std::max(sides, square) : sides, sides, fused ? std::max(sides, square) : 0, 0};
    case Operation::solve:
      return {square, sides, sides, fused ? sides : 0, pivots};
    case Operation::inverse:
      return {square, 0, square, 0, pivots};
    default:
      return {square, square, square, 0, 0};
  }
}

int64_t bytes_of(const Problem& p, int64_t columns, bool fused) {
  int64_t elements = 0;
  for (const int64_t area : areas(p, columns, fused)) elements += area;
  return elements * size_of(p.dtype);
}

std::optional<Plan> make_plan(const Request& request) {
  const Target& target = request.target;
  Plan plan;
  Problem& p = plan.core = request.problem;
  const int64_t n = p.order();
  const bool by_factor = p.operation == Operation::cholesky_solve;
  if (!target.cuda || target.routes == Routes::vendor || n > 1024) return std::nullopt;
  if (!p.is_cholesky() && !by_factor && n > kMostPivoted) return std::nullopt;
  // Only one axis can be staged as columns. The others read the matrix again.
  const bool shared = p.columns.size() > 1;
  p.batch = collapse(join(rest(p.columns), p.batch), X);
  p.columns.resize(std::min<size_t>(p.columns.size(), 1));
  if (p.batch.size() > kMaxRank) return std::nullopt;

  const int64_t total = count(p.columns);
  const int64_t systems = count(p.batch);
  const bool whole = p.operation != Operation::solve && !by_factor;
  // While each matrix has a multiprocessor to itself, one launch is sooner done than several.
  const int64_t most =
      systems <= target.processors || request.forced ? target.shared_bytes - 1024 : kStagedBytes * 3 / 2;
  plan.fused = p.wants_gradient && !shared && !(by_factor && is_complex(p.dtype)) && total <= 128 &&
               bytes_of(p, total, true) <= std::min<int64_t>(most, int64_t{64} * 1024);
  int64_t columns = total;
  while (!whole && !plan.fused && columns > 32 && bytes_of(p, columns, false) > kStagedBytes)
    columns = next_power_of_two(columns) / 2;
  const int64_t one = bytes_of(p, columns, plan.fused);
  if (one > (p.is_cholesky() || by_factor ? most : target.shared_bytes - 1024)) return std::nullopt;
  // A thread takes a whole column, so two triangular solves are faster on few columns of a long one, and on a shared
  // factor.
  if (by_factor && !request.forced && n > 16 && (shared || n > 32 || 4 * total < n)) return std::nullopt;

  // The lanes of a factorisation, or the columns of a solve, fill whole rounds of the block's threads.
  const int64_t jobs = by_factor ? columns : std::clamp<int64_t>(next_power_of_two(n), 4, p.is_cholesky() ? 16 : 32);
  const int64_t round = std::max<int64_t>(1, plan.threads / jobs);
  int64_t items = std::min({std::max(kStagedBytes / one, std::min(round, 2 * kStagedBytes / one)), 4 * round,
                            ceil_div(systems, int64_t{2} * target.processors)});
  if (items > 4) items -= items % (items > round ? round : 4);
  plan.items = static_cast<int>(columns < total ? 1 : std::max<int64_t>(items, 1));
  plan.columns = static_cast<int>(columns);
  if (n > 64 && plan.items == 1) plan.threads = 256;
  int64_t elements = 0;
  for (const int i : {M, B, X, Y, DM}) {
    plan.starts[i] = static_cast<int>(elements);
    elements += round_up(areas(p, columns, plan.fused)[i] * plan.items, 4);
  }
  plan.shared_bytes = elements * size_of(p.dtype);
  return plan;
}

[[maybe_unused]] void run(const Plan& plan, const Buffers& buffers, Stream stream) {
  (plan.core.is_cholesky() ? run_cholesky : run_solve)(plan, buffers, stream);
}

}  // namespace

const Route kRoute = Route::of<make_plan, STRIDED_KERNEL(run)>("staged", Role::baseline);

}  // namespace strided::factor::staged
