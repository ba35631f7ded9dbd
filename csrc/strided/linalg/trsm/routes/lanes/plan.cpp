#include "strided/linalg/trsm/routes/lanes/plan.h"

namespace strided::trsm::lanes {
namespace {

std::optional<Plan> make_plan(const Request& request) {
  if (!suits_kernels(request)) return std::nullopt;
  const Target& target = request.target;
  const System& s = request.problem;
  const int64_t columns = count(s.columns);
  if (s.order() <= 8 || s.order() > 32 || s.columns.size() > 1 || columns > 8) return std::nullopt;
  // Past four columns, a few large systems are finished sooner by a block to a column, and many small ones by a thread.
  const bool few_large = s.order() > 16 && count(s.batch) * columns <= int64_t{2} * target.processors;
  const bool many_small = s.order() <= 12 && !is_complex(s.dtype) && count(s.batch) > int64_t{32} * target.processors;
  // So are many that would leave a third of a warp idle.
  const bool many_idle = s.order() > 16 && s.order() <= 22 && !is_complex(s.dtype) &&
                         count(s.batch) * columns >= int64_t{512} * target.processors;
  if (columns > 4 && (few_large || many_small || many_idle)) return std::nullopt;
  Plan plan;
  plan.core = s;
  plan.threads = size_of(s.dtype) == 16 ? 64 : 128;
  plan.fused = s.wants_gradient;
  return plan;
}

}  // namespace

const Route kRoute = Route::of<make_plan, STRIDED_KERNEL(run)>("lanes", Role::baseline);

}  // namespace strided::trsm::lanes
