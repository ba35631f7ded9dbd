// Calling our own operators, and looking over their arguments.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "ops/compat/foreign.h"
#include "ops/compat/transforms.h"
#include "ops/support/tensors.h"

namespace torchops {

template <class Test, class... Args>
bool any_tensor(Test test, const Args&... args) {
  const auto one = [&](const auto& arg) {
    using Arg = std::decay_t<decltype(arg)>;
    if constexpr (std::is_same_v<Arg, Tensor>) {
      return arg.defined() && test(arg);
    } else if constexpr (std::is_same_v<Arg, OptionalTensor>) {
      return arg && arg->defined() && test(*arg);
    } else {
      return false;
    }
  };
  return (one(args) || ...);
}

template <class... Args>
bool needs_graph(const Args&... args) {
  return at::GradMode::is_enabled() && any_tensor([](const Tensor& t) { return t.requires_grad(); }, args...);
}

template <class... Args>
bool is_transformed(const Args&... args) {
  return any_tensor(is_under_transform, args...);
}

template <class... Args>
bool has_tangent(const Args&... args) {
  return any_tensor([](const Tensor& t) { return tangent_of(t).defined(); }, args...);
}

// Whether a call that has no rules for torch.func has to be made of other operators.
template <class... Args>
bool needs_stock(const Args&... args) {
  return is_transformed(args...) || any_tensor(is_foreign, args...);
}

// Calls an operator through the dispatcher.
template <class Op, class... Args>
auto call(const Args&... args) {
  static const auto handle = c10::Dispatcher::singleton()
                                 .findSchemaOrThrow((std::string("torchops::") + Op::name).c_str(), "")
                                 .template typed<decltype(Op::kernel)>();
  return handle.call(args...);
}

template <class Op, class... Args>
auto call_below_autograd(const Args&... args) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  return call<Op>(args...);
}

}  // namespace torchops
