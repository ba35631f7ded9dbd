#include "strided/gemm/routes.h"

namespace strided::gemm {
namespace {

// The tensor cores where they apply, unless the sum is too short to fill them.
Route::Chosen force_a_kernel(const Problem& problem, const Target& target) {
  const auto forced = [&](const Route& route) { return route.plan(route, {problem, target, true}); };
  Route::Chosen tiled = forced(wgmma::kRoute);
  if (!tiled) tiled = forced(mma::kRoute);
  if (tiled && count(problem.k) > 8) return tiled;
  Route::Chosen small = forced(tiny::kRoute);
  return small ? small : tiled;
}

Route::Chosen choose_within_limit(const Problem& problem, const Target& target) {
  if (problem.wide_result) return blas::kRoute.plan(blas::kRoute, {problem, target, true});
  Route::Chosen plan = target.routes == Routes::kernels ? force_a_kernel(problem, target) : nullptr;
  if (!plan) plan = select(routes(), problem, target);
  return plan->partials > 1 && !target.split_k ? select(routes(), problem, target.forcing(&blas::kRoute)) : plan;
}

}  // namespace

const std::vector<const Route*>& routes() {
  static const std::vector<const Route*> all{STRIDED_GEMM_ROUTES(STRIDED_LIST_ROUTE)};
  return all;
}

Route::Chosen choose(const Problem& problem, const Target& target) {
  Route::Chosen plan = choose_within_limit(problem, target);
  if (problem.scratch_limit == INT64_MAX || (plan && plan->route != &reference::kRoute)) return plan;
  Problem unlimited = problem;
  unlimited.scratch_limit = INT64_MAX;
  return choose_within_limit(unlimited, target);
}

}  // namespace strided::gemm
