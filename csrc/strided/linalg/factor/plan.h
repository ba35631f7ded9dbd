// A batch of Cholesky factorisations, or of their gradients. Each route is a folder of routes/, and the caller runs it.
#pragma once

#include "strided/core/layout.h"
#include "strided/core/route.h"

namespace strided::factor {

enum class Operation : uint8_t { cholesky, cholesky_grad };

struct Problem {
  Operation operation = Operation::cholesky;
  Dtype dtype = Dtype::f32;
  int64_t matrices = 1, order = 1;
};

struct Buffers {};

struct Plan;
using Route = strided::Route<Problem, Plan, Buffers>;
using Request = Route::Asked;

struct Plan : Choice<Route> {
  int64_t leading = 0;  // if not 0, the order of the first of two diagonal blocks, each of which is planned in turn
};

// clang-format off
#define STRIDED_FACTOR_ROUTES(ROUTE) \
  ROUTE(staged)                      \
  ROUTE(blocked)                     \
  ROUTE(vendor)
// clang-format on

STRIDED_FACTOR_ROUTES(STRIDED_DECLARE_ROUTE)

const std::vector<const Route*>& routes();

}  // namespace strided::factor
