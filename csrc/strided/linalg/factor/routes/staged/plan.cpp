// The staged route: a block is small enough for one launch of linalg/small, which the caller makes.
#include "strided/linalg/factor/plan.h"

#include "strided/linalg/small/plan.h"
#include "strided/linalg/small/routines/cholesky.h"

namespace strided::factor::staged {
namespace {

// Beyond this, so few matrices share a multiprocessor that their chains of steps leave it idle, and products do better.
constexpr int64_t kMostBytes = int64_t{40} * 1024;

std::optional<Plan> make_plan(const Request& request) {
  const Problem& p = request.problem;
  const bool forward = p.operation == Operation::cholesky;
  const small::Routine& routine =
      forward ? small::routine_of<small::Cholesky>() : small::routine_of<small::CholeskyGrad>();
  // While each matrix has a multiprocessor to itself, one launch is sooner done than several.
  const bool crowded =
      p.matrices > request.target.processors && (forward ? 1 : 2) * p.order * p.order * size_of(p.dtype) > kMostBytes;
  if ((crowded && !request.forced) || !has_kernel(routine, p.dtype, {p.matrices, p.order, p.order}, request.target))
    return std::nullopt;
  return Plan{};
}

}  // namespace

const Route kRoute = Route::of<make_plan>("staged", Role::baseline);

}  // namespace strided::factor::staged
