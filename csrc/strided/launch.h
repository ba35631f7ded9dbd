// What a caller needs to launch the engine's kernels.
#pragma once

#include <cuda_runtime_api.h>

#include <stdexcept>
#include <string>

namespace strided {

inline void check(cudaError_t status, const char* what) {
  if (status != cudaSuccess)
    throw std::runtime_error(std::string("torchops: ") + what + ": " + cudaGetErrorString(status));
}

}  // namespace strided
