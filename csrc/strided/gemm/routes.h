// The routes of a product, each of which is a folder of routes/.
#pragma once

#include "strided/gemm/plan.h"

namespace strided::gemm {

// The planners that take longest come last, where the best estimate so far spares them the most.
// clang-format off
#define STRIDED_GEMM_ROUTES(ROUTE) \
  ROUTE(blas)                      \
  ROUTE(compact)                   \
  ROUTE(shallow)                   \
  ROUTE(gemv)                      \
  ROUTE(tiny)                      \
  ROUTE(mma)                       \
  ROUTE(wgmma)                     \
  ROUTE(warp)                      \
  ROUTE(dmma)                      \
  ROUTE(reference)
// clang-format on

STRIDED_GEMM_ROUTES(STRIDED_DECLARE_ROUTE)

const std::vector<const Route*>& routes();

Route::Chosen choose(const Problem& problem, const Target& target);

}  // namespace strided::gemm
