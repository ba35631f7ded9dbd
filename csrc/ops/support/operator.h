// The dispatcher wiring that every operator shares. An operator is a struct with:
//   name     its name under torchops::
//   kernel   checks, allocates and computes: the CPU, CUDA and Meta kernel, written with SymInt sizes
//   stock    the same function in ATen operators, for torch.func, forward AD and tensors that are not plain memory
//   record   the call through its torch::autograd::Function
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "ops/support/foreign.h"
#include "ops/support/tensors.h"

namespace torchops {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

inline OptionalTensor if_defined(const Tensor& t) { return t.defined() ? OptionalTensor(t) : std::nullopt; }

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
bool is_transformed(const Args&... args) {
  return c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerBackMode) ||
         any_tensor([](const Tensor& t) { return t._fw_grad(/*level=*/0).defined(); }, args...);
}

template <class... Args>
bool needs_graph(const Args&... args) {
  return at::GradMode::is_enabled() && any_tensor([](const Tensor& t) { return t.requires_grad(); }, args...);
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

namespace wiring {

template <class Op, class Signature = decltype(Op::kernel)>
struct Kernels;

template <class Op, class Result, class... Args>
struct Kernels<Op, Result(Args...)> {
  static Result autograd(Args... args) {
    if (is_transformed(args...) || any_tensor(is_foreign, args...)) return Op::stock(args...);
    return needs_graph(args...) ? Op::record(args...) : call_below_autograd<Op>(args...);
  }
};

template <class Op>
void define_backends(torch::Library& library, const char* signature) {
  library.def((std::string(Op::name) + signature).c_str(), {at::Tag::pt2_compliant_tag});
  // CUDA is registered in a CPU-only build too, where the kernel says why it cannot run.
  for (const auto key : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA, c10::DispatchKey::Meta}) {
    library.impl(Op::name, torch::dispatch(key, TORCH_FN(Op::kernel)));
  }
}

}  // namespace wiring

template <class Op>
void define(torch::Library& library, const char* signature) {
  wiring::define_backends<Op>(library, signature);
  library.impl(Op::name, torch::dispatch(c10::DispatchKey::Autograd, TORCH_FN(wiring::Kernels<Op>::autograd)));
  library.impl(Op::name, torch::dispatch(c10::DispatchKey::FuncTorchBatchedDecomposition, TORCH_FN(Op::stock)));
}

// An operator whose kernel only calls differentiable operators, and so needs neither `stock` nor `record`.
template <class Op>
void define_composite(torch::Library& library, const char* signature) {
  wiring::define_backends<Op>(library, signature);
  for (const auto key : {c10::DispatchKey::Autograd, c10::DispatchKey::FuncTorchBatchedDecomposition}) {
    library.impl(Op::name, torch::dispatch(key, TORCH_FN(Op::kernel)));
  }
}

// An operator of which autograd and tracers see only the operators that it calls.
template <class Op>
void define_decomposed(torch::Library& library, const char* signature) {
  library.def((std::string(Op::name) + signature).c_str(), {at::Tag::pt2_compliant_tag});
  for (const auto key : {c10::DispatchKey::CompositeImplicitAutograd, c10::DispatchKey::FuncTorchBatchedDecomposition})
    library.impl(Op::name, torch::dispatch(key, TORCH_FN(Op::kernel)));
}

// For operators that autograd calls only from below itself, and whose results it never differentiates.
template <class Op>
void define_inner(torch::Library& library, const char* signature) {
  wiring::define_backends<Op>(library, signature);
  library.impl(Op::name, torch::dispatch(c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough()));
}

// The dispatcher copies conjugate and negative views unless told that the kernel reads their flags.
template <class... Ops>
void accept_lazy_views(torch::Library& library) {
  for (const auto key : {c10::DispatchKey::Conjugate, c10::DispatchKey::Negative}) {
    (library.impl(Ops::name, torch::dispatch(key, torch::CppFunction::makeFallthrough())), ...);
  }
}

// What a Function saved. Sharding libraries free a tensor's memory, and must have restored it by now.
inline variable_list saved_tensors(AutogradContext* ctx) {
  variable_list tensors = ctx->get_saved_variables();
  for (const Tensor& t : tensors) {
    TORCH_CHECK(!t.defined() || is_backed(t), "torchops: the memory of a tensor ", t.sym_sizes(),
                " that was saved for the backward has been freed by an inplace operation on its storage");
  }
  return tensors;
}

// `gather` and `embedding` can hand back sparse gradients.
inline Tensor strided_gradient(const Tensor& g) { return g.layout() == at::kStrided ? g : g.to_dense(); }

// An operand's sizes and the strides that its gradient will have, kept in place of the operand.
struct Blueprint {
  std::vector<c10::SymInt> sizes, strides;

  void save(AutogradContext* ctx, const std::string& key) const {
    std::vector<c10::SymInt> both = sizes;
    both.insert(both.end(), strides.begin(), strides.end());
    ctx->saved_data[key] = c10::SymIntArrayRef(both);
  }

  static Blueprint load(AutogradContext* ctx, const std::string& key) {
    const std::vector<c10::SymInt> both = ctx->saved_data[key].toSymIntVector();
    const auto middle = both.begin() + static_cast<std::ptrdiff_t>(both.size() / 2);
    return {{both.begin(), middle}, {middle, both.end()}};
  }
};

inline Blueprint blueprint_of(const Tensor& t) { return {t.sym_sizes().vec(), dense_strides(t)}; }

}  // namespace torchops
