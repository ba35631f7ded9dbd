#include "strided/linalg/trsm/routes/trsv/plan.h"

namespace strided::trsm::trsv {
namespace {

std::optional<Plan> make_plan(const Request& request) {
  const System& s = request.problem;
  const int64_t width = size_of(s.dtype);
  const int64_t systems = count(s.batch) * count(s.columns);
  if (!request.target.cuda || s.batch.size() + s.columns.size() > kMaxRank) return std::nullopt;
  // A block to each system would leave the GPU idle. Each right-hand side reads the matrix again.
  const bool few = 2 * systems <= request.target.processors &&
                   (s.columns.empty() || (systems <= 32 && systems * s.order() <= 1 << 16));
  if (!request.forced && (s.order() < 192 || !few)) return std::nullopt;
  // The diagonal block, a row's partial sums, and its unknown and reciprocal.
  const auto bytes = [&](int64_t rows) { return rows * (rows + 4 + 33 + 3) * width; };
  Plan plan;
  plan.core = s;
  plan.rows = width <= 8 && bytes(128) < request.target.shared_bytes ? 128 : 64;
  plan.shared_bytes = bytes(plan.rows);
  // A counter, and each 32-bit word of the solution beside a flag.
  plan.scratch_bytes = 8 + 2 * width * s.order() * systems;
  return plan;
}

}  // namespace

const Route kRoute = Route::of<make_plan, STRIDED_KERNEL(run)>("trsv", Role::baseline);

}  // namespace strided::trsm::trsv
