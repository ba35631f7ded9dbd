#include "ops/runtime/schedule.h"

#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include "strided/core/gpus.h"
#include "strided/gemm/cost.h"

#ifdef TORCHOPS_CUDA
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAStream.h>
#endif

namespace torchops {
namespace {

// What it takes a host to allocate a result and launch a kernel.
constexpr double kLaunchHostMicroseconds = 4;

thread_local std::optional<Recording> current_recording;

std::vector<std::string> gpu_names() {
  std::vector<std::string> names;
  for (const auto& gpu : strided::kNamedGpus) names.emplace_back(gpu.name);
  return names;
}

// `device` is one of those names, or a device of torch's.
void start_recording(const std::string& device) {
  const auto* gpu = std::find_if(std::begin(strided::kNamedGpus), std::end(strided::kNamedGpus),
                                 [&](const strided::NamedGpu& known) { return device == known.name; });
  current_recording = {gpu != std::end(strided::kNamedGpus) ? gpu->target : describe_device(at::Device(device)), {}};
}

// Returns the fields of a torchops.Step for each step.
void stop_recording(const c10::OperatorHandle& /*op*/, torch::jit::Stack* stack) {
  c10::impl::GenericList rows(c10::AnyType::get());
  for (const Step& step : std::exchange(current_recording, std::nullopt).value_or(Recording()).steps) {
    const strided::Summary& s = step.summary;
    const std::string detail = step.times == 1 ? s.detail : c10::str(s.detail, ", ", step.times, " times");
    rows.push_back(c10::ivalue::Tuple::create(
        {step.result, s.route, detail, step.times * s.copied_bytes, s.scratch_bytes, s.shared_bytes}));
  }
  stack->emplace_back(rows);
}

size_t steps_so_far() { return current_recording ? current_recording->steps.size() : 0; }

}  // namespace

Recording* recording() { return current_recording ? &*current_recording : nullptr; }

void issue(const at::Tensor& on, c10::function_ref<Schedule()> describe, c10::function_ref<void(Stream)> launch) {
  if (!on.is_meta()) return issue(on, launch);
  if (recording() == nullptr) return;
  for (Step& step : describe()) recording()->steps.push_back(std::move(step));
}

void issue(const at::Tensor& on, c10::function_ref<void(Stream)> launch) {
  if (on.is_meta()) return;
  const c10::DeviceGuard guard(on.device());
#ifdef TORCHOPS_CUDA
  if (on.is_cuda()) return launch(c10::cuda::getCurrentCUDAStream());
#endif
  launch(nullptr);
}

bool is_being_captured([[maybe_unused]] const at::Tensor& on) {
#ifdef TORCHOPS_CUDA
  if (on.is_cuda()) {
    const c10::DeviceGuard guard(on.device());
    return c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None;
  }
#endif
  return false;
}

void merging_repeats(c10::function_ref<void()> run) {
  const auto start = static_cast<std::ptrdiff_t>(steps_so_far());
  run();
  if (!current_recording) return;
  Schedule& steps = current_recording->steps;
  auto end = steps.begin() + start;
  for (auto next = end; next != steps.end(); ++next) {
    const auto same = std::find_if(steps.begin() + start, end, [&](const Step& step) {
      return step.result == next->result && step.summary.route == next->summary.route &&
             step.summary.detail == next->summary.detail;
    });
    if (same != end) {
      same->times += next->times;
    } else {
      std::iter_swap(end++, next);
    }
  }
  steps.erase(end, steps.end());
}

at::Tensor recorded_as(const char* result, c10::function_ref<at::Tensor()> compute) {
  const size_t start = steps_so_far();
  at::Tensor value = compute();
  if (steps_so_far() > start) recording()->steps.back().result = result;
  return value;
}

int64_t chunk_length(int64_t extent, int64_t parts) {
  const int64_t even = strided::ceil_div(extent, parts);
  const int64_t multiple = even > 2048 ? 256 : even > 256 ? 64 : even > 16 ? 16 : strided::next_power_of_two(even);
  return std::min(extent, strided::round_up(even, multiple));
}

void for_each_chunk(int64_t extent, int64_t length, c10::function_ref<void(int64_t, int64_t)> visit) {
  merging_repeats([&] {
    for (int64_t start = 0; start < extent; start += length) visit(start, std::min(length, extent - start));
  });
}

Cost Cost::of_pass(double bytes, const strided::Target& target) {
  return of_launch(strided::gemm::stream_cost(bytes, target));
}

Cost Cost::of_launch(double microseconds) { return {microseconds, kLaunchHostMicroseconds, 0}; }

Cost& Cost::operator+=(const Cost& next) {
  return *this = {device + next.device, host + next.host, std::max(peak_bytes, next.peak_bytes)};
}

Cost price(const strided::Target& target, c10::function_ref<void()> run) {
  std::optional<Recording> outer = std::exchange(current_recording, Recording{target, {}});
  const auto restore = c10::make_scope_exit([&] { current_recording = std::move(outer); });
  const at::NoGradGuard no_grad;
  const at::AutoDispatchBelowADInplaceOrView guard;
  run();
  Cost total;
  for (const Step& step : recording()->steps) {
    if (step.microseconds != 0) total += static_cast<int>(step.times) * Cost::of_launch(step.microseconds);
    total.peak_bytes = std::max(total.peak_bytes, step.summary.scratch_bytes);
  }
  return total;
}

TORCH_LIBRARY(torchops, library) {
  library.def("_gpu_names() -> str[]", gpu_names);
  library.def("_start_recording(str device) -> ()", start_recording);
  library.def("_stop_recording() -> Any[]", torch::CppFunction::makeFromBoxedFunction<stop_recording>());
}

}  // namespace torchops
