// What the planners are told about the device and about torch's settings.
#pragma once

#include <ATen/core/Tensor.h>

#include "strided/core/target.h"

namespace torchops {

// Code under `if constexpr (kHasCuda)` may name kernels that a build for the CPU lacks.
#ifdef TORCHOPS_CUDA
constexpr bool kHasCuda = true;
#else
constexpr bool kHasCuda = false;
#endif

// Whether the library has kernels for a device.
bool can_run_on(at::Device device);

// These raise where it has none. A meta tensor stands for the device that a schedule is being recorded for.
strided::Target describe_device(at::Device device);
strided::Target target_for(at::Device device, at::ScalarType type);
inline strided::Target target_for(const at::Tensor& t) { return target_for(t.device(), t.scalar_type()); }

// The same for a family that cannot run a GPU's plans on the CPU, as products can to test their planner.
inline strided::Target native_target_for(const at::Tensor& t) {
  strided::Target target = target_for(t);
  target.cuda = target.cuda && !t.is_cpu();
  return target;
}

}  // namespace torchops
