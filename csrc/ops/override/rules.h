// Which ATen operators the override takes over, when, and with what.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/ivalue.h>
#include <ATen/core/stack.h>

namespace torchops::override {

using Arguments = c10::ArrayRef<c10::IValue>;

struct Verdict {
  bool taken;
  const char* reason;
};

inline constexpr char kNoGain[] = "nothing to gain";
constexpr Verdict kNothingToGain{false, kNoGain};
constexpr Verdict kInvalid{false, "torch will refuse it"};

// What a replacement stands in for: the whole operator with its autograd node, or only the kernel under stock's.
enum class Level : uint8_t { graph, kernel };

// The keys at which stock has the kernels that a rule goes in front of.
enum class Keys : uint8_t {
  composite,  // CompositeImplicitAutograd
  autograd,   // Autograd; the operator's kernel calls another that has a rule
  both,       // Autograd, CPU and CUDA
  cuda        // CUDA alone, for an operator of which we have only the kernel
};

struct Rule {
  const char* name;  // which `only=` takes
  const char* op;    // under aten::
  const char* overload;
  Keys keys;
  Verdict (*decide)(Arguments);
  // Replaces the ATen operator's arguments by its results.
  void (*run)(torch::jit::Stack&);
};

// Runs the operator of ours that has this name on the stack.
template <const char* kName>
void call_ours(torch::jit::Stack& stack) {
  static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(c10::str("torchops::", kName).c_str(), "");
  op.callBoxed(stack);
}

constexpr size_t kRuleCount = 34;
extern const std::array<Rule, kRuleCount> kRules;

// False also inside the kernel of another operator, such as logsumexp, whose own backward will be used.
bool is_differentiated(const at::Tensor& t);

// Why this level may not touch the call, or null if it may.
const char* obstacle(Level level, Arguments arguments);

}  // namespace torchops::override
