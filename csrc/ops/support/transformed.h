// Calls an operator under torch.func or forward-mode AD.
#pragma once

#include "ops/support/autograd.h"

namespace torchops {

// The tangents of an operator's tensors, numbered as for Backprop::wants. One that is zero is undefined.
using Tangents = Tensors;

// a + b and a - b, where an undefined tensor is zero.
inline Tensor plus(const Tensor& a, const Tensor& b) { return !a.defined() ? b : b.defined() ? a + b : a; }
inline Tensor minus(const Tensor& a, const Tensor& b) { return !b.defined() ? a : a.defined() ? a - b : -b; }

// linear(tangent), or zero.
template <class Linear>
Tensor through(const Tensor& tangent, Linear linear) {
  return tangent.defined() ? Tensor(linear(tangent)) : Tensor();
}

// change(value) for a tensor that is given, and any other argument as it is.
template <class Arg, class Change>
Arg change_tensor(const Arg& arg, Change change) {
  if constexpr (std::is_same_v<Arg, Tensor>) {
    return arg.defined() ? change(arg) : arg;
  } else if constexpr (std::is_same_v<Arg, OptionalTensor>) {
    return arg && arg->defined() ? change(*arg) : arg;
  } else {
    return arg;
  }
}

// Moves the tensors of a tuple to a list, or back.
template <class... Values>
Tensors take_tensors(std::tuple<Values...>& values) {
  Tensors tensors;
  const auto take = [&](auto& value) {
    if constexpr (std::is_same_v<decltype(value), Tensor&>) tensors.push_back(std::exchange(value, {}));
  };
  std::apply([&](auto&... each) { (take(each), ...); }, values);
  return tensors;
}

template <class... Values>
void restore_tensors(std::tuple<Values...>& values, const Tensors& tensors) {
  const auto restore = [next = tensors.begin()](auto& value) mutable {
    if constexpr (std::is_same_v<decltype(value), Tensor&>) value = *next++;
  };
  std::apply([restore = restore](auto&... each) mutable { (restore(each), ...); }, values);
}

// Computes Op below autograd, and differentiates it in both modes by the `saved`, `backward` and `tangent` of Rules.
template <class Op, class Rules = Op, class... Args>
auto call_differentiated(const Args&... args) {
  auto result = call_below_autograd<Op>(args...);
  const Tensors results = as_list(result);
  Tensors inputs;
  any_tensor([&](const Tensor& t) { return inputs.push_back(t), false; }, args...);
  auto values = Rules::saved(result, args...);
  Tensors saved = take_tensors(values);
  const auto backward = [values](Tensors gradients, const Tensors& tensors, c10::function_ref<bool(size_t)> wants) {
    if (!make_strided(gradients)) return Tensors();
    auto own = values;
    restore_tensors(own, tensors);
    return as_list(std::apply(
        [&](const auto&... each) {
          return Rules::backward({wants, std::move(gradients)}, each...);
        },
        own));
  };
  attach_node(Op::name, inputs, results, backward, [&] {
    if (!has_tangent(args...)) return saved;
    Tangents given;
    for (const Tensor& t : inputs) given.push_back(tangent_of(t));
    const auto primal = [](const Tensor& t) { return tangent_of(t).defined() ? t._fw_primal(/*level=*/0) : t; };
    const Tensors found = as_list(Rules::tangent(given, result, change_tensor(args, primal)...));
    for (size_t i = 0; i < found.size(); ++i) {
      if (found[i].defined()) results[i]._set_fw_grad(found[i], /*level=*/0, /*is_inplace_op=*/false);
    }
    return saved;
  });
  return result;
}

template <class... Args>
Mapping mapping_of(const Args&... args) {
  Mapping mapping;
  any_tensor([&](const Tensor& t) { return mapping.consider(t), false; }, args...);
  return mapping;
}

// For call_mapped: a tensor that is passed on as it is, and so must not be mapped.
constexpr int64_t kShared = -1;

// A batching rule. Each tensor that is given has batch axes that broadcast, and then as many others as `core_axes`
// says. The mapped axis goes in front of them all, so it costs a stride, and nothing is expanded.
template <class Op, class... Args>
auto call_mapped(at::IntArrayRef core_axes, const Args&... args) {
  const Mapping mapping = mapping_of(args...);
  int64_t batch_axes = 0;
  const int64_t* core = core_axes.begin();
  const auto misfits = [&](const Tensor& t) {
    const int64_t own = *core++;
    if (own != kShared) batch_axes = std::max(batch_axes, t.dim() - own);
    return own == kShared ? mapping.maps(t) : t.dim() < own;
  };
  if (any_tensor(misfits, args...)) return Op::stock(args...);
  const c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::FuncTorchBatched);
  core = core_axes.begin();
  const auto unwrap = [&](const Tensor& t) {
    const int64_t own = *core++;
    return own == kShared ? t : mapping.unwrap(t, batch_axes + own);
  };
  const std::tuple<Args...> unwrapped{change_tensor(args, unwrap)...};
  auto result = std::apply([](const auto&... each) { return call<Op>(each...); }, unwrapped);
  if constexpr (std::is_same_v<decltype(result), Tensor>) {
    return mapping.wrap(result);
  } else {
    std::apply([&](auto&... each) { ((each = mapping.wrap(each)), ...); }, result);
    return result;
  }
}

}  // namespace torchops
