// How an operator is declared: as a struct that derives from Operator, and is passed to `define`.
#pragma once

#include <ATen/autocast_mode.h>
#include <torch/library.h>

#include "ops/support/transformed.h"
#include "ops/switch/rules.h"

namespace torchops {

enum class Autograd : uint8_t {
  own,         // by `record` if there is one, else by `saved` and `backward`, else through `stock`
  composite,   // the kernel calls only differentiable operators
  decomposed,  // the same, and tracers see only those
  none         // it is called from below autograd, and its results are never differentiated
};

// What autocast does to its floating operands, which is what it does to those of torch's operator.
enum class Autocast : uint8_t { none, lower_precision, float32_on_cpu };

// Besides what it overrides of these, an operator has:
//   name     its name under torchops::
//   schema   its arguments and results
//   kernel   checks, allocates and computes: the CPU, CUDA and Meta kernel, written with SymInt sizes
//   stock    the same function in other operators, for tensors that are not plain memory and wherever a rule is missing
struct Operator {
  static constexpr Autograd autograd = Autograd::own;
  static constexpr Autocast autocast = Autocast::none;
  // Otherwise the dispatcher copies conjugate and negative views.
  static constexpr bool reads_lazy_views = false;

  // `record` takes the kernel's arguments when a gradient is needed. The others are described in autograd.h.
  static constexpr std::nullptr_t record{}, forward{}, saved{};

  // For torch.func and forward AD. `mapped` is the batching rule, which takes the kernel's arguments. `core_axes`
  // stands for one that is just call_mapped. `tangent` takes the Tangents, the results and the arguments, and returns
  // the leading results' tangents. `transformed` takes the arguments, if call_differentiated is not what should be
  // done.
  static constexpr std::nullptr_t mapped{}, core_axes{}, tangent{}, transformed{};

  // For the switch. Both take a CallSite and then the kernel's arguments. Without `substitute`, it calls the operator.
  static constexpr std::nullptr_t verdict{}, substitute{};
  static std::vector<Rule> replaces() { return {}; }
};

template <class T>
constexpr bool kIsGiven = !std::is_null_pointer_v<std::remove_cv_t<T>>;

namespace wiring {

template <class Op, class Signature = decltype(Op::kernel)>
struct Kernels;

template <class Op, class Result, class... Args>
struct Kernels<Op, Result(Args...)> {
  static Result autograd(Args... args) {
    if (any_tensor(is_foreign, args...)) return Op::stock(args...);
    const bool is_dual = has_tangent(args...);
    if (!is_dual && !needs_graph(args...)) return call_below_autograd<Op>(args...);
    if (is_dual || is_torch_func_active()) return transformed(args...);
    if constexpr (kIsGiven<decltype(Op::record)>) {
      return Op::record(args...);
    } else if constexpr (kIsGiven<decltype(Op::saved)>) {
      return call_with_autograd<Op>(args...);
    } else {
      return Op::stock(args...);
    }
  }

  static Result transformed(Args... args) {
    if constexpr (kIsGiven<decltype(Op::transformed)>) {
      return Op::transformed(args...);
    } else if constexpr (kIsGiven<decltype(Op::tangent)>) {
      return call_differentiated<Op>(args...);
    } else {
      return Op::stock(args...);
    }
  }

  static Result mapped(Args... args) {
    const Mapping mapping = mapping_of(args...);
    if (!mapping.is_running()) {
      const c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::FuncTorchBatched);
      return call<Op>(args...);
    }
    if (std::optional<Result> cast = autocast_first(args...)) return *std::move(cast);
    if constexpr (kIsGiven<decltype(Op::mapped)>) {
      if (!mapping.is_empty()) return Op::mapped(args...);
    } else if constexpr (kIsGiven<decltype(Op::core_axes)>) {
      if (!mapping.is_empty()) return call_mapped<Op>(Op::core_axes, args...);
    }
    return Op::stock(args...);
  }

  static Result mapped_decomposition(Args... args) {
    std::optional<Result> cast = autocast_first(args...);
    return cast ? *std::move(cast) : Op::kernel(args...);
  }

  // The dispatcher reaches a batching rule before autocast, but the rule has to see the operands as they will be cast.
  static std::optional<Result> autocast_first([[maybe_unused]] Args... args) {
    if constexpr (Op::autocast != Autocast::none) {
      const auto casts = [&](at::DeviceType device) {
        return at::autocast::is_autocast_enabled(device) &&
               any_tensor([&](const Tensor& t) { return t.device().type() == device; }, args...);
      };
      constexpr bool kToFloat = Op::autocast == Autocast::float32_on_cpu;
      if (casts(at::kCPU)) return autocast<at::kCPU, kToFloat>(args...);
      if constexpr (!kToFloat) {
        if (casts(at::kCUDA)) return autocast<at::kCUDA>(args...);
      }
    }
    return std::nullopt;
  }

  static Result meta(Args... args) {
    note_tracing();
    return Op::kernel(args...);
  }

  // Casts to whichever dtype autocast has at the time of the call.
  template <at::DeviceType kDevice, bool kToFloat = false>
  static Result autocast(Args... args) {
    const c10::impl::ExcludeDispatchKeyGuard guard(at::autocast::get_autocast_dispatch_key_from_device_type(kDevice));
    const at::ScalarType type = kToFloat ? at::kFloat : at::autocast::get_autocast_dtype(kDevice);
    return call<Op>(at::autocast::cached_cast(type, args, kDevice)...);
  }

  static std::tuple<Args...> unchanged(Args... args) { return {args...}; }
};

// kAdapt turns the arguments that are given into a tuple of the operator's own, or into nothing if torch refuses them.
template <class Op, auto kAdapt>
struct Boxed {
  using Given = Unboxing<decltype(kAdapt)>;

  static Verdict verdict(CallSite& site, Arguments arguments) {
    return Given::call(arguments, [&](const auto&... given) {
      const std::optional own = kAdapt(given...);
      return own ? std::apply([&](const auto&... args) { return Op::verdict(site, args...); }, *own) : kInvalid;
    });
  }

  static torch::jit::Stack substitute(const CallSite& site, Arguments arguments) {
    const auto run = [&](const auto&... args) {
      if constexpr (kIsGiven<decltype(Op::substitute)>) {
        return as_list(Op::substitute(site, args...));
      } else {
        return as_list(call<Op>(args...));
      }
    };
    const variable_list results =
        Given::call(arguments, [&](const auto&... given) { return std::apply(run, *std::optional(kAdapt(given...))); });
    return {results.begin(), results.end()};
  }
};

// The kernels are passed as pointers, so that operators of one signature share the code that boxes them.
template <class Op>
void define(torch::Library& library) {
  using Key = c10::DispatchKey;
  using Own = Kernels<Op>;
  const auto add = [&](std::initializer_list<Key> keys, auto kernel) {
    for (const Key key : keys) library.impl(Op::name, torch::dispatch(key, kernel()));
  };
  const auto use = [&](std::initializer_list<Key> keys, auto* function) { add(keys, [&] { return function; }); };
  const std::string schema = Op::schema;
  library.def((Op::name + schema).c_str(), {at::Tag::pt2_compliant_tag});
  if constexpr (Op::autograd == Autograd::decomposed) {
    use({Key::CompositeImplicitAutograd}, &Op::kernel);
  } else {
    // CUDA is registered in a CPU-only build too, where the kernel says why it cannot run.
    use({Key::CPU, Key::CUDA}, &Op::kernel);
    use({Key::Meta}, &Own::meta);
  }
  if constexpr (Op::autograd == Autograd::own) {
    use({Key::Autograd}, &Own::autograd);
    use({Key::FuncTorchBatched}, &Own::mapped);
  }
  if (Op::autograd == Autograd::composite) use({Key::Autograd}, &Op::kernel);
  if constexpr (Op::autograd == Autograd::composite || Op::autograd == Autograd::decomposed)
    use({Key::FuncTorchBatchedDecomposition}, &Own::mapped_decomposition);
  if (Op::autograd == Autograd::none) add({Key::Autograd}, torch::CppFunction::makeFallthrough);
  if (Op::reads_lazy_views) add({Key::Conjugate, Key::Negative}, torch::CppFunction::makeFallthrough);
  if constexpr (Op::autocast == Autocast::lower_precision) {
    use({Key::AutocastCPU}, &Own::template autocast<at::kCPU>);
    use({Key::AutocastCUDA}, &Own::template autocast<at::kCUDA>);
  } else if constexpr (Op::autocast == Autocast::float32_on_cpu) {
    use({Key::AutocastCPU}, &Own::template autocast<at::kCPU, true>);
  }
  if constexpr (kIsGiven<decltype(Op::verdict)>) define_query(Op::name, schema, Boxed<Op, &Own::unchanged>::verdict);
  for (const Rule& rule : Op::replaces()) rules().push_back(rule);
}

}  // namespace wiring

template <class... Ops>
void define(torch::Library& library) {
  (wiring::define<Ops>(library), ...);
}

// A rule for `replaces`. If the overload's arguments are not the operator's, kAdapt is a function from the first to a
// tuple of the second.
template <class Op, auto kAdapt = &wiring::Kernels<Op>::unchanged>
Rule rule(const char* name, const char* overload, Keys keys) {
  using Own = wiring::Boxed<Op, kAdapt>;
  return {name, overload, keys, Own::Given::kArity, Own::verdict, Own::substitute};
}

}  // namespace torchops
