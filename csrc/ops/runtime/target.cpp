#include "ops/runtime/target.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <c10/util/env.h>

#include <mutex>

#include "ops/runtime/routes.h"
#include "ops/runtime/schedule.h"

#ifdef TORCHOPS_CUDA
#include <ATen/cuda/CUDAContextLight.h>
#include <c10/cuda/CUDAGuard.h>

#include "strided/device/runtime.h"
#endif

namespace torchops {
namespace {

#ifdef TORCHOPS_CUDA
// Its capability is 0 if the library has no code for it.
const strided::Target& describe_gpu(at::Device device) {
  static std::array<std::once_flag, C10_COMPILE_TIME_MAX_GPUS> asked;
  static std::array<strided::Target, C10_COMPILE_TIME_MAX_GPUS> known;
  const c10::DeviceIndex index = device.has_index() ? device.index() : c10::cuda::current_device();
  std::call_once(asked.at(index), [&] {
    const c10::cuda::CUDAGuard guard(index);
    known[index] = strided::current_gpu();
  });
  return known[index];
}
#endif

// cuBLAS obeys the variable whatever torch asks of it.
bool allows_tf32() {
  static const bool forbidden = c10::utils::get_env("NVIDIA_TF32_OVERRIDE") == "0";
  const auto precision = at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL);
  return precision == at::Float32Precision::TF32 && !at::NoTF32Guard::should_disable_tf32() && !forbidden;
}

bool allows_split_k(at::ScalarType type) {
  constexpr auto kForbidden = at::CuBLASReductionOption::DisallowReducedPrecisionDisallowSplitK;
  if (type == at::kHalf) return at::globalContext().allowFP16ReductionCuBLAS() != kForbidden;
  return type != at::kBFloat16 || at::globalContext().allowBF16ReductionCuBLAS() != kForbidden;
}

}  // namespace

strided::Target describe_device(at::Device device) {
  strided::Target target;
  if (device.is_cpu()) {
    target.cuda = target.wgmma = false;
    target.processors = at::get_num_threads();
  } else if (device.is_cuda()) {
#ifdef TORCHOPS_CUDA
    target = describe_gpu(device);
    TORCH_CHECK(target.capability != 0, "torchops was built with no code for the ",
                at::cuda::getDeviceProperties(device.index())->name,
                ". Rebuild it where this GPU is present, or with its architecture in TORCH_CUDA_ARCH_LIST");
#else
    TORCH_CHECK(
        false,
        "torchops was built without CUDA, because torch had no CUDA support or nvcc was not found. Install both, "
        "then run: pip install --no-build-isolation --force-reinstall --no-deps --no-cache-dir <torchops source>");
#endif
  }
  return target;
}

bool can_run_on(at::Device device) {
#ifdef TORCHOPS_CUDA
  if (device.is_cuda()) return describe_gpu(device).capability != 0;
#endif
  return device.is_cpu() || (device.is_meta() && recording() != nullptr);
}

strided::Target target_for(at::Device device, at::ScalarType type) {
  const RouteSetting& current = route_setting();
  strided::Target target = device.is_meta() && recording() != nullptr ? recording()->target : describe_device(device);
  if (current.always_cuda && !target.cuda) target = {};
  target.routes = current.routes;
  target.named = current.named;
  target.tf32 = target.cuda && (type == at::kFloat || type == at::kComplexFloat) && allows_tf32();
  target.split_k = !target.cuda || allows_split_k(type);
  return target;
}

}  // namespace torchops
