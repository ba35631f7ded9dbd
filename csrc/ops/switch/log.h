// Tells `compare`, `python -m torchops run` and `explain` what the switch made of each call.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "ops/switch/rules.h"

namespace torchops {

// A description that outlives the call's arguments.
struct LoggedCall {
  // Nothing unless somebody is listening.
  static std::optional<LoggedCall> if_wanted(const c10::OperatorHandle& op, Arguments arguments,
                                             const Verdict& verdict);

  void log() const;

  c10::OperatorName op;
  Verdict verdict;
  std::string shapes, details;
  torch::jit::Stack arguments;  // if they are being kept, and the call was taken
};

}  // namespace torchops
