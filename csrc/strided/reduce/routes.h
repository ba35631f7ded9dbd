// The routes of a reduction, each of which is a folder of routes/.
#pragma once

#include "strided/reduce/plan.h"

namespace strided::reduce {

// clang-format off
#define STRIDED_REDUCE_ROUTES(ROUTE) \
  ROUTE(short_rows)                  \
  ROUTE(rows)                        \
  ROUTE(columns)                     \
  ROUTE(compact)                     \
  ROUTE(loops)                       \
  ROUTE(reference)
// clang-format on

STRIDED_REDUCE_ROUTES(STRIDED_DECLARE_ROUTE)

const std::vector<const Route*>& routes();

Route::Chosen choose(const Problem& problem, const Target& target);

}  // namespace strided::reduce
