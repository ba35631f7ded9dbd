// The routes that form DM where the solve's kernel does not, each of which is a folder of routes/.
#pragma once

#include "strided/core/route.h"
#include "strided/linalg/trsm/system.h"

namespace strided::trsm::gradient {

struct Plan;
using Route = strided::Route<System, Plan, Buffers>;
using Request = Route::Asked;

// The kernel writes DM from X and Y, with zeros outside the triangle.
struct Plan : Choice<Route> {
  System core;
};

// clang-format off
#define STRIDED_TRSM_GRADIENT_ROUTES(ROUTE) \
  ROUTE(outer)                              \
  ROUTE(product)
// clang-format on

STRIDED_TRSM_GRADIENT_ROUTES(STRIDED_DECLARE_ROUTE)

const std::vector<const Route*>& routes();

// Whether the kernels can index it, and their tiles would not be mostly empty.
bool suits_kernels(const System& core, const Target& target);

}  // namespace strided::trsm::gradient
