// An operator's work is a schedule of steps, which it issues in order. On a device each step is launched as it is
// issued. On meta tensors the steps are recorded, for `explain` to print or for the switch to price.
#pragma once

#include <c10/util/FunctionRef.h>

#include "ops/runtime/target.h"
#include "strided/core/layout.h"
#include "strided/core/route.h"

namespace torchops {

using strided::Stream;

struct Step {
  std::string result;
  strided::Summary summary;
  double microseconds = 0;  // estimated; 0 for a view, and for a result of the step before's launch
  int64_t times = 1;
};

using Schedule = std::vector<Step>;

struct Recording {
  strided::Target target;
  Schedule steps;
};

// This thread's, or null.
Recording* recording();

// Whether a kernel has more to do for this result than allocate it.
inline bool needs_plan(const at::Tensor& result) {
  return (!result.is_meta() || recording() != nullptr) && result.numel() != 0;
}

// Issues work for the device of `on`. `launch` runs with that device current, and is given a GPU's current stream.
// Work that has no description is housekeeping, such as filling a result with zeros.
void issue(const at::Tensor& on, c10::function_ref<Schedule()> describe, c10::function_ref<void(Stream)> launch);
void issue(const at::Tensor& on, c10::function_ref<void(Stream)> launch);

// Whether a CUDA graph is being captured from the work for this tensor, so that the host cannot wait for it.
bool is_being_captured(const at::Tensor& on);

// Adds a step that has nothing of its own to launch.
inline void mention(const at::Tensor& on, const char* result, const char* route, const char* detail) {
  if (on.is_meta() && recording() != nullptr) recording()->steps.push_back({result, {route, detail}});
}

// Of the steps that `run` issues, those that are alike are recorded as one.
void merging_repeats(c10::function_ref<void()> run);

// For a result that another operator computes under a name of its own.
at::Tensor recorded_as(const char* result, c10::function_ref<at::Tensor()> compute);

// Chunks are as aligned as the whole axis, and hold whole sectors or tiles if they are long enough.
int64_t chunk_length(int64_t extent, int64_t parts);
void for_each_chunk(int64_t extent, int64_t length, c10::function_ref<void(int64_t start, int64_t length)> visit);

// An estimate of what some work takes. Times are in microseconds.
struct Cost {
  double device = 0, host = 0;
  int64_t peak_bytes = 0;

  // One launch that reads and writes this many bytes.
  static Cost of_pass(double bytes, const strided::Target& target);
  static Cost of_launch(double microseconds);

  // Work that follows.
  Cost& operator+=(const Cost& next);
  friend Cost operator+(Cost first, const Cost& next) { return first += next; }
  friend Cost operator*(int times, const Cost& each) {
    return {times * each.device, times * each.host, each.peak_bytes};
  }
};

// Of the steps that `run` issues on meta tensors. Its memory is the largest scratch of any of them.
Cost price(const strided::Target& target, c10::function_ref<void()> run);

}  // namespace torchops
