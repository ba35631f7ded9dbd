// The trsv route: a few large systems with a few right-hand sides, each spread over the GPU in a single launch.
#pragma once

#include "strided/linalg/trsm/plan.h"

namespace strided::trsm::trsv {

struct Plan : trsm::Plan {
  int rows = 0;  // of a block: 64 or 128
};

void run(const Plan& plan, const Buffers& buffers, Stream stream);

}  // namespace strided::trsm::trsv
