// The staged route: a block keeps whole matrices in shared memory, and does all of an operation in one launch.
#pragma once

#include "strided/linalg/factor/plan.h"

namespace strided::factor::staged {

// A warp holds a row of LU in each lane.
constexpr int kMostPivoted = 32;

struct Plan : factor::Plan {
  int threads = 128;
  int items = 1;    // matrices in a block
  int columns = 1;  // right-hand sides in a block
  // Where each operand starts in shared memory, in elements. DM's place holds the pivots.
  std::array<int, 5> starts{};
};

void run_cholesky(const Plan& plan, const Buffers& buffers, Stream stream);
void run_solve(const Plan& plan, const Buffers& buffers, Stream stream);

}  // namespace strided::factor::staged
