// The steps of a Cholesky factorisation and of its gradient, where the blocked route cuts them in halves.
#pragma once

#include "strided/linalg/factor/plan.h"

namespace strided::factor {

enum class Action : uint8_t {
  block,  // the diagonal block [begin, end), which has a plan of its own. A blocked plan only names the steps after it
  panel,  // rows [middle, end) of columns [begin, middle), and the update of a diagonal block by them
};

struct Step {
  Action action;
  int64_t begin, middle, end;
  const Route* route = nullptr;  // of a block
};

// The factorisation goes from the first row down, and its gradient from the last row up.
std::vector<Step> make_schedule(Problem problem, const Target& target);

}  // namespace strided::factor
