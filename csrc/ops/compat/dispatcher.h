// Registering a kernel over another, which the dispatcher has no complete interface for.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

namespace torchops {

// By a name such as "sum.dim_IntList".
std::optional<c10::OperatorHandle> find_aten_overload(std::string_view name);

// Calls an operator whose kernel is in Python. It goes straight to that kernel, so no tracer records it.
torch::jit::Stack call_python(const c10::OperatorHandle& op, torch::jit::Stack arguments);

// A kernel that stands in front of the others at one key. It is never withdrawn, because another library may have
// registered over it and kept it to call, and so an Interposer must never be destroyed.
class Interposer {
 public:
  Interposer(c10::OperatorHandle op, c10::DispatchKey key);

  void install(torch::CppFunction kernel);

  // Calls the kernel that lies beneath ours.
  void pass_on(c10::DispatchKeySet keys, torch::jit::Stack* stack);

 private:
  void find_next();

  c10::OperatorHandle op_;
  c10::DispatchKey key_;
  torch::Library library_;
  std::atomic<const c10::SafeKernelFunction*> next_{nullptr};
};

}  // namespace torchops
