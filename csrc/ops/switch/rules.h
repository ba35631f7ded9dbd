// A rule says that the switch may put one of our operators in the place of an ATen overload.
#pragma once

#include <ATen/core/ivalue.h>
#include <ATen/core/stack.h>

#include "ops/switch/verdict.h"

namespace torchops {

using Arguments = c10::ArrayRef<c10::IValue>;

// What a replacement stands in for: the whole operator with its autograd node, or only the kernel under stock's.
enum class Level : uint8_t { graph, kernel };

// The keys at which stock has the kernels that a rule goes in front of.
enum class Keys : uint8_t {
  composite,    // CompositeImplicitAutograd
  transformed,  // the same, and under torch.func too, where its decomposition would reach no other rule
  autograd,     // Autograd; the operator's kernel calls another that has a rule
  both,         // Autograd, CPU and CUDA
  cuda          // CUDA alone, for an operator of which we have only the kernel
};

// The functions take the overload's arguments, without `out`.
struct Rule {
  const char* name;      // which `only=` takes
  const char* overload;  // under aten::, such as "sum.dim_IntList"
  Keys keys;
  size_t arity;
  Verdict (*verdict)(CallSite&, Arguments);
  torch::jit::Stack (*substitute)(const CallSite&, Arguments);
};

// Every operator adds its own when the library is loaded.
std::vector<Rule>& rules();

template <class Visit>
void for_each_tensor(Arguments arguments, Visit visit) {
  for (const c10::IValue& argument : arguments) {
    if (argument.isTensor()) visit(argument.toTensor());
    if (!argument.isTensorList()) continue;
    for (const c10::IValue& item : argument.toListRef()) visit(item.toTensor());
  }
}

// Why this level may not touch the call, or null if it may. It gives an eager call's site its device.
const char* obstacle(Level level, CallSite& site, Arguments arguments, bool crosses_transforms = false);

// Defines torchops_verdicts::<name> for the compiled switch. It takes a CallSite's device, similar_calls and unshared,
// and then the arguments of `schema`. It returns whether the call is taken, why, and the CallSite's `kept`.
void define_query(const char* name, const std::string& schema, Verdict (*verdict)(CallSite&, Arguments));

// What converts to a parameter of this type, and lives as long as the call that it is made for.
template <class Parameter>
decltype(auto) unbox(const c10::IValue& value) {
  using T = std::decay_t<Parameter>;
  if constexpr (std::is_same_v<T, at::Tensor>) {
    return value.toTensor();
  } else if constexpr (std::is_same_v<T, at::TensorList>) {
    return value.toTensorVector();
  } else if constexpr (std::is_same_v<T, at::IntArrayRef>) {
    return value.toDimVector();
  } else if constexpr (std::is_same_v<T, at::OptionalIntArrayRef>) {
    return value.to<c10::OptionalArray<int64_t>>();
  } else if constexpr (std::is_same_v<T, std::string_view>) {
    return value.toStringView();
  } else {
    return value.to<T>();
  }
}

template <class Function>
struct Unboxing;

// Calls `visit` with boxed arguments as the parameters of this function.
template <class Result, class... Parameters>
struct Unboxing<Result (*)(Parameters...)> {
  static constexpr size_t kArity = sizeof...(Parameters);

  template <class Visit>
  static auto call(Arguments arguments, Visit visit) {
    return call(arguments, visit, std::index_sequence_for<Parameters...>());
  }

  template <class Visit, size_t... kPlaces>
  static auto call(Arguments arguments, Visit visit, std::index_sequence<kPlaces...> /*all*/) {
    return [&](Parameters... typed) { return visit(typed...); }(unbox<Parameters>(arguments[kPlaces])...);
  }
};

}  // namespace torchops
