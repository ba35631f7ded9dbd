// Which ATen operators the override takes over, when, and with what.
#pragma once

#include <ATen/core/ivalue.h>
#include <ATen/core/stack.h>

namespace torchops::override {

using Arguments = c10::ArrayRef<c10::IValue>;

struct Verdict {
  bool taken;
  const char* reason;
};

struct Rule {
  const char* name;  // under aten::, which is also the name that `only=` takes
  const char* overload;
  const char* replacement;  // under torchops::
  Verdict (*decide)(Arguments);
  // Turns the ATen operator's arguments into the replacement's.
  void (*adapt)(torch::jit::Stack&);
};

constexpr size_t kRuleCount = 16;
extern const std::array<Rule, kRuleCount> kRules;

// False also inside the kernel of another operator, such as logsumexp, whose own backward will be used.
bool is_differentiated(const at::Tensor& t);

// Refuses what no rule can take, then asks the rule.
Verdict judge(const Rule& rule, Arguments arguments);

}  // namespace torchops::override
