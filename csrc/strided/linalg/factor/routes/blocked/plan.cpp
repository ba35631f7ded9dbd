// The blocked route of Cholesky and its gradient, which the caller runs: two diagonal blocks, with a triangular solve
// and products between them.
#include "strided/linalg/factor/plan.h"

namespace strided::factor::blocked {
namespace {

constexpr int64_t kPanel = 16;

std::optional<Plan> make_plan(const Request& request) {
  const Problem& p = request.problem;
  const int64_t n = p.order;
  if (n <= kPanel) return std::nullopt;
  // cuSOLVER keeps the whole GPU busy on one large matrix, where our diagonal blocks would each have one
  // multiprocessor. The gradient has no such library, and takes a fifth of the operations in blocks.
  const bool library_wins = !request.target.cuda || (p.matrices <= 2 && n >= 1024);
  if (!request.forced && (p.operation == Operation::cholesky ? library_wins : !request.target.cuda && n <= 128))
    return std::nullopt;
  Plan plan;
  plan.leading = round_up(n / 2, n > 128 ? 64 : kPanel);
  return plan;
}

}  // namespace

const Route kRoute = Route::of<make_plan>("blocked", Role::baseline);

}  // namespace strided::factor::blocked
