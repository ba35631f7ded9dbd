// Finds out which of the library's architectures a GPU runs, and how fast the GPU is.
#include <algorithm>
#include <array>
#include <mutex>

#include "strided/device/runtime.h"

namespace strided {
namespace {

// It is never launched. Its thread limit tells the host whether it was compiled with wgmma.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
__global__ void __launch_bounds__(2) probe_kernel() {}
#else
__global__ void __launch_bounds__(1) probe_kernel() {}
#endif

}  // namespace

const CompiledCode& compiled_code() {
  constexpr int kMostDevices = 128;
  static std::array<std::once_flag, kMostDevices> asked;
  static std::array<CompiledCode, kMostDevices> known;
  int device = 0;
  check(cudaGetDevice(&device), "finding the current GPU");
  std::call_once(asked.at(device), [&] {
    cudaFuncAttributes attributes{};
    const cudaError_t status = cudaFuncGetAttributes(&attributes, probe_kernel);
    // The error would otherwise be reported by the next kernel that anyone launches.
    if (status != cudaSuccess) cudaGetLastError();
    if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction ||
        status == cudaErrorUnsupportedPtxVersion)
      return;
    check(status, "looking for kernels for this GPU");
    known[device] = {attributes.ptxVersion, attributes.maxThreadsPerBlock == 2};
  });
  return known[device];
}

Target current_gpu() {
  int device = 0;
  check(cudaGetDevice(&device), "finding the current GPU");
  cudaDeviceProp gpu{};
  check(cudaGetDeviceProperties(&gpu, device), "describing the GPU");
  const auto attribute = [&](cudaDeviceAttr name) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, name, device), "describing the GPU");
    return value;
  };
  Target target{gpu.multiProcessorCount, compiled_code().capability, static_cast<int>(gpu.sharedMemPerBlockOptin)};
  target.wgmma = compiled_code().wgmma;
  target.architecture = architecture_of(10 * gpu.major + gpu.minor);
  target.l2_megabytes = gpu.l2CacheSize >> 20;
  // A GPU that shares the host's memory may report no clock for it.
  target.megahertz = std::max(attribute(cudaDevAttrClockRate) / 1000, 500);
  const int64_t bytes_per_millisecond = int64_t{2} * attribute(cudaDevAttrMemoryClockRate) * (gpu.memoryBusWidth / 8);
  target.gigabytes_per_second = std::max(static_cast<int>(bytes_per_millisecond / 1000000), 100);
  // The runtime gives the ratio by architecture, so the Hopper parts whose fp64 is cut are known only by name.
  const std::string name = gpu.name;
  const auto is_named = [&](const char* part) { return name.find(part) != std::string::npos; };
  const bool cut = is_named("H800") || (is_named("H20") && !is_named("H200"));
  const bool slow = attribute(cudaDevAttrSingleToDoublePrecisionPerfRatio) > 2;
  target.fp64_per_cycle = cut ? 4 : slow ? 2 : gpu.major == 9 ? 128 : 64;
  return target;
}

}  // namespace strided
