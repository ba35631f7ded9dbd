// Puts a kernel in front of each ATen operator that has a rule.
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include "ops/override/log.h"

namespace torchops::override {
namespace {

using c10::DispatchKey;
using torch::jit::Stack;

// The Autograd keys catch a composite before it decomposes, and inference_mode skips them.
constexpr DispatchKey kKeys[] = {
    DispatchKey::AutogradCPU,
    DispatchKey::CPU,
#ifdef TORCHOPS_CUDA
    DispatchKey::AutogradCUDA,
    DispatchKey::CUDA,
#endif
};
constexpr size_t kHookCount = kRuleCount * std::size(kKeys);

struct Hook {
  c10::SafeKernelFunction previous;
  c10::OperatorHandle replacement;
};

// Once the hooks are in, switching on and off is one store to `selected`, so other threads may be running.
std::atomic<uint32_t> selected{0};
std::vector<Hook> hooks;
// Never destroyed at exit, when the dispatcher may be gone.
torch::Library* installed = nullptr;

// A call is judged once: what stock does inside it, and what we do, goes straight through.
thread_local bool inside = false;

void run_replacement(const Rule& rule, const Hook& hook, size_t arguments, Stack* stack) {
  Stack own = torch::jit::pop(*stack, arguments);
  rule.adapt(own);
  const at::Tensor first = own[0].toTensor();
  hook.replacement.callBoxed(own);
  stack->push_back(own[0]);
  if (std::string_view(rule.name) != "triangular_solve") return;
  // This operator also returns a copy of the matrices, broadcast and stored by columns.
  at::DimVector sizes(own[0].toTensor().sizes());
  sizes.back() = first.size(-1);
  stack->emplace_back(first.expand(sizes).mT().clone(at::MemoryFormat::Contiguous).mT());
}

void intercept(size_t index, const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  const size_t number = index % kRuleCount;
  const Hook& hook = hooks[index];
  if (inside || (selected.load() >> number & 1) == 0) return hook.previous.callBoxed(op, keys, stack);
  inside = true;
  const auto leave = c10::make_scope_exit([] { inside = false; });
  const Rule& rule = kRules[number];
  const Arguments arguments = torch::jit::last(*stack, op.schema().arguments().size());
  const Verdict verdict = judge(rule, arguments);
  log_call(rule, arguments, verdict);
  verdict.taken ? run_replacement(rule, hook, arguments.size(), stack) : hook.previous.callBoxed(op, keys, stack);
}

// The kernels carry no state, so a thread that reads the dispatch table while it changes gets a working one.
template <size_t kIndex>
void kernel(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  intercept(kIndex, op, keys, stack);
}

struct IgnoreWarnings : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

template <size_t... kIndices>
void install(std::index_sequence<kIndices...> /*all*/) {
  auto& dispatcher = c10::Dispatcher::singleton();
  // Every previous kernel is taken first: a backend kernel changes what a composite's Autograd key resolves to.
  for (size_t index = 0; index < kHookCount; ++index) {
    const Rule& rule = kRules[index % kRuleCount];
    const auto op = dispatcher.findSchemaOrThrow(c10::str("aten::", rule.name).c_str(), rule.overload);
    hooks.push_back({op.getComputedKernelForDispatchKey(kKeys[index / kRuleCount]),
                     dispatcher.findSchemaOrThrow(c10::str("torchops::", rule.replacement).c_str(), "")});
  }
  IgnoreWarnings about_overriding;
  const c10::WarningUtils::WarningHandlerGuard guard(&about_overriding);
  installed = new torch::Library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
  const auto add = [](size_t index, torch::CppFunction function) {
    const Rule& rule = kRules[index % kRuleCount];
    const std::string name = c10::str(rule.name, *rule.overload != 0 ? "." : "", rule.overload);
    installed->impl(name.c_str(), torch::dispatch(kKeys[index / kRuleCount], std::move(function)));
  };
  (add(kIndices, torch::CppFunction::makeFromBoxedFunction<kernel<kIndices>>()), ...);
}

// Python calls this under its lock. `alone` promises that no other thread can be inside a hook.
void select_operators(const std::vector<std::string>& names, bool alone) {
  uint32_t bits = 0;
  for (size_t number = 0; number < kRuleCount; ++number) {
    if (std::count(names.begin(), names.end(), kRules[number].name) != 0) bits |= 1U << number;
  }
  if (bits != 0 && installed == nullptr) install(std::make_index_sequence<kHookCount>());
  selected = bits;
  if (bits == 0 && alone && !inside) {
    delete std::exchange(installed, nullptr);
    hooks.clear();
  }
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchops, library) { library.def("_override(str[] names, bool alone) -> ()", select_operators); }

}  // namespace torchops::override
