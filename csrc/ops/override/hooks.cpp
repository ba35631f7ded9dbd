// Puts a kernel in front of each ATen operator that has a rule.
//
// Each goes at a key where stock has one already. Tracers ask the dispatcher which keys an operator has, and remember
// the answer, so it must be the same with the hooks and without them.
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <list>
#include <mutex>

#include "ops/override/log.h"
#include "ops/support/planning.h"

namespace torchops::override {
namespace {

using c10::DispatchKey;
using torch::jit::Stack;

// Each rule has a place for a hook at the graph level, and one for each device's kernel.
constexpr size_t kPlaces = 3;
constexpr size_t kHookCount = kRuleCount * kPlaces;

std::optional<DispatchKey> key_of(size_t index) {
  const Keys keys = kRules[index / kPlaces].keys;
  if (index % kPlaces == 0 && keys != Keys::cuda)
    return keys == Keys::composite ? DispatchKey::CompositeImplicitAutograd : DispatchKey::Autograd;
  if (index % kPlaces == 1 && keys == Keys::both) return DispatchKey::CPU;
  if (index % kPlaces == 2 && (keys == Keys::both || keys == Keys::cuda)) return DispatchKey::CUDA;
  return std::nullopt;
}

// The hooks stay once they are in, so switching is one store, and other threads may be running. Nothing here is
// destroyed at exit, when the dispatcher may be gone.
struct Hook {
  std::atomic<const c10::SafeKernelFunction*> previous{nullptr};
  torch::Library* registration = nullptr;
};
std::array<Hook, kHookCount> hooks;
std::atomic<uint64_t> selected{0};

struct IgnoreWarnings : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

torch::CppFunction kernel_at(size_t index);

// Registers a hook, anew if it was in, over whichever kernel is then on top.
void install(size_t index) {
  static std::mutex mutex;
  static auto* kept = new std::list<c10::SafeKernelFunction>;
  const std::lock_guard lock(mutex);
  const Rule& rule = kRules[index / kPlaces];
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(c10::str("aten::", rule.op).c_str(), rule.overload);
  const std::optional<DispatchKey> key = key_of(index);
  Hook& hook = hooks[index];
  delete std::exchange(hook.registration, nullptr);
  if (!key || !op.hasKernelForDispatchKey(*key)) return;
  // An alias key's kernel can be had only through a runtime key, and no back end has one of its own at this.
  const DispatchKey runtime = c10::isAliasDispatchKey(*key) ? DispatchKey::AutogradPrivateUse3 : *key;
  hook.previous = &kept->emplace_back(op.getComputedKernelForDispatchKey(runtime));

  IgnoreWarnings about_overriding;
  const c10::WarningUtils::WarningHandlerGuard guard(&about_overriding);
  hook.registration = new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
  hook.registration->impl(c10::str(rule.op, *rule.overload != 0 ? "." : "", rule.overload).c_str(), kernel_at(index));
}

void call_previous(size_t index, const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  const c10::SafeKernelFunction* previous = hooks[index].previous;
  try {
    previous->callBoxed(op, keys, stack);
  } catch (const c10::Error& error) {
    // The library that registered it has taken it away. Torch says so only by this error, before it touches the stack.
    if (error.msg() != "SafeKernelFunction has been invalidated " + previous->debug()) throw;
    if (hooks[index].previous == previous) install(index);
    hooks[index].previous.load()->callBoxed(op, keys, stack);
  }
}

// One call of the program's passes several hooks on its way down: linear, matmul, mm, and mm's kernel.
struct Descent {
  bool open = false;       // an outer hook is passing its call on
  bool weighed = false;    // and found nothing to gain in any part of it
  bool taken = false;      // an inner hook took it
  bool replacing = false;  // our own operator is running, and what it asks of ATen goes straight through
};
thread_local Descent descent;

void replace(const Rule& rule, Level level, size_t arguments, Stack* stack) {
  descent.replacing = true;
  const auto leave = c10::make_scope_exit([] { descent.replacing = false; });
  const c10::impl::ExcludeDispatchKeyGuard below(
      level == Level::graph ? c10::autocast_dispatch_keyset
                            : c10::autocast_dispatch_keyset | c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  RECORD_FUNCTION("torchops::override", std::vector<c10::IValue>());
  Stack own = torch::jit::pop(*stack, arguments);
  rule.run(own);
  std::move(own.begin(), own.end(), std::back_inserter(*stack));
}

void intercept(size_t index, const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  const Level level = index % kPlaces == 0 ? Level::graph : Level::kernel;
  const bool on = (selected.load(std::memory_order_relaxed) >> index / kPlaces & 1) != 0 || explaining();
  if (!on || descent.replacing || descent.weighed) return call_previous(index, op, keys, stack);

  const Rule& rule = kRules[index / kPlaces];
  const Arguments arguments = torch::jit::last(*stack, op.schema().arguments().size());
  const char* in_the_way = obstacle(level, arguments);
  const Verdict verdict = in_the_way != nullptr ? Verdict{false, in_the_way} : rule.decide(arguments);
  if (verdict.taken) {
    descent.taken = true;
    if (const auto call = LoggedCall::if_wanted(rule, arguments, verdict)) call->log();
    return replace(rule, level, arguments.size(), stack);
  }
  if (level == Level::kernel && descent.open) return call_previous(index, op, keys, stack);

  // A call that stays with stock is logged once, and not at all if a part of it is taken further down.
  const auto call = descent.open ? std::nullopt : LoggedCall::if_wanted(rule, arguments, verdict);
  const Descent outer = descent;
  const auto leave = c10::make_scope_exit([&] { descent = {outer.open, outer.weighed, outer.taken || descent.taken}; });
  descent = {true, verdict.reason == kNoGain, false};
  call_previous(index, op, keys, stack);
  if (call && !descent.taken) call->log();
}

// The kernels carry no state, so a thread that reads the dispatch table while it changes gets a working one.
template <size_t kIndex>
void kernel(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  intercept(kIndex, op, keys, stack);
}

template <size_t... kIndices>
torch::CppFunction kernel_at(size_t index, std::index_sequence<kIndices...> /*all*/) {
  constexpr std::array kMakers{+[] { return torch::CppFunction::makeFromBoxedFunction<kernel<kIndices>>(); }...};
  return kMakers[index]();
}

torch::CppFunction kernel_at(size_t index) { return kernel_at(index, std::make_index_sequence<kHookCount>()); }

void install_hooks() {
  static std::once_flag once;
  std::call_once(once, [] {
    for (size_t index = 0; index < kHookCount; ++index) install(index);
  });
}

int64_t bits_of(const std::vector<std::string>& names) {
  static_assert(kRuleCount < 64);
  uint64_t bits = 0;
  for (size_t number = 0; number < kRuleCount; ++number) {
    if (std::count(names.begin(), names.end(), kRules[number].name) != 0) bits |= uint64_t{1} << number;
  }
  return static_cast<int64_t>(bits);
}

void select_operators(int64_t bits) {
  if (bits != 0) install_hooks();
  selected = static_cast<uint64_t>(bits);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchops, library) {
  library.def("_install_hooks() -> ()", install_hooks);
  library.def("_bits_of(str[] names) -> int", bits_of);
  library.def("_override(int bits) -> ()", select_operators);
}

}  // namespace torchops::override
