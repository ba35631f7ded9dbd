// The setting that limits which routes the planners choose from.
#pragma once

#include "strided/core/target.h"

namespace torchops {

struct RouteSetting {
  std::string name;
  strided::Routes routes;
  const void* named = nullptr;
  bool always_cuda = false;  // CPU tensors run the GPU's BLAS plans, which tests that planner where there is no GPU
};

// One for the process, because backward runs on threads of its own.
const RouteSetting& route_setting();

}  // namespace torchops
