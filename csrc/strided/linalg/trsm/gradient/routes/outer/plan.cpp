#include "strided/linalg/trsm/gradient/routes/outer/plan.h"

namespace strided::trsm::gradient::outer {
namespace {

std::optional<Plan> make_plan(const Request& request) {
  const System& core = request.problem;
  if (!suits_kernels(core, request.target) || core.columns.size() > 1 ||
      count(core.columns) > (is_complex(core.dtype) ? 32 : 64))
    return std::nullopt;
  Plan plan;
  plan.core = core;
  return plan;
}

}  // namespace

const Route kRoute = Route::of<make_plan, STRIDED_KERNEL(run)>("outer", Role::baseline);

}  // namespace strided::trsm::gradient::outer
