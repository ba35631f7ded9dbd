// The routes of a solve, each of which is a folder of routes/, and what every one's plan has.
#pragma once

#include "strided/core/route.h"
#include "strided/linalg/trsm/system.h"

namespace strided::trsm {

struct Plan;
using Route = strided::Route<System, Plan, Buffers>;
using Request = Route::Asked;

struct Plan : Choice<Route> {
  System core;         // the system as the route takes it
  bool fused = false;  // the kernel forms DM too
  // If it is not 0, DM is this many dense copies of itself, to be summed.
  int64_t partial_gradients = 0;
  int64_t scratch_bytes = 0;
};

// clang-format off
#define STRIDED_TRSM_ROUTES(ROUTE) \
  ROUTE(vendor)                    \
  ROUTE(trsv)                      \
  ROUTE(grid_stride)               \
  ROUTE(tiles)                     \
  ROUTE(subwarp)                   \
  ROUTE(lanes)                     \
  ROUTE(threads)                   \
  ROUTE(panels)                    \
  ROUTE(blocked)                   \
  ROUTE(reference)
// clang-format on

STRIDED_TRSM_ROUTES(STRIDED_DECLARE_ROUTE)

const std::vector<const Route*>& routes();

// Whether the fast kernels can index it.
inline bool suits_kernels(const Request& request) {
  return request.target.cuda && request.problem.batch.size() <= kMaxRank && request.problem.columns.size() <= kMaxRank;
}

}  // namespace strided::trsm
