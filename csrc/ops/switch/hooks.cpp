// Puts a kernel in front of each ATen overload that has a rule.
//
// Each goes at a key where stock has one already. Tracers ask the dispatcher which keys an operator has, and remember
// the answer, so it must be the same with the hooks and without them.
#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/flat_hash_map.h>

#include <deque>
#include <mutex>

#include "ops/compat/dispatcher.h"
#include "ops/switch/log.h"

namespace torchops {
namespace {

using c10::DispatchKey;
using torch::jit::Stack;

// Where a hook can go: at the graph level, in front of vmap's decomposition, and in front of each device's kernel.
enum Place : uint8_t { kGraph, kMapped, kCpu, kCuda, kPlaces };

struct Hooked {
  size_t rule;
  bool has_out, in_place;
  std::array<Interposer*, kPlaces> hooks{};
};

// The hooks stay once they are in, so switching is one store, and other threads may be running. Nothing here is
// destroyed at exit, when the dispatcher may be gone.
auto& hooked = *new ska::flat_hash_map<c10::OperatorHandle, Hooked>;

// A selection has a flag for each rule.
using Selected = std::vector<bool>;
auto& selections = *new std::deque<Selected>;
std::mutex selections_mutex;
std::atomic<const Selected*> selected{nullptr};

// One call of the program's passes several hooks on its way down: linear, matmul, mm, and mm's kernel.
struct Descent {
  bool open = false;       // an outer hook is passing its call on
  bool weighed = false;    // and found nothing to gain in any part of it
  bool taken = false;      // an inner hook took it
  bool replacing = false;  // our own operator is running, and what it asks of ATen goes straight through
};
thread_local Descent descent;

Stack replace(const Rule& rule, Level level, const CallSite& site, Arguments arguments) {
  descent.replacing = true;
  const auto leave = c10::make_scope_exit([] { descent.replacing = false; });
  const c10::impl::ExcludeDispatchKeyGuard below(
      level == Level::graph ? c10::autocast_dispatch_keyset
                            : c10::autocast_dispatch_keyset | c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  RECORD_FUNCTION("torchops::override", std::vector<c10::IValue>());
  return rule.substitute(site, arguments);
}

// What a verdict asks of ATen to price a call goes straight through too.
Verdict judge(const Rule& rule, Level level, CallSite& site, Arguments arguments) {
  if (const char* in_the_way = obstacle(level, site, arguments, rule.keys == Keys::transformed))
    return declined(in_the_way);
  descent.replacing = true;
  const auto leave = c10::make_scope_exit([] { descent.replacing = false; });
  return rule.verdict(site, arguments);
}

// It carries no state, so a thread that reads the dispatch table while it changes gets a working kernel.
template <Place kPlace>
void intercept(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  const Hooked& entry = hooked.at(op);
  Interposer& hook = *entry.hooks[kPlace];
  const Selected* chosen = selected.load(std::memory_order_acquire);
  const bool on = (chosen != nullptr && (*chosen)[entry.rule]) || recording() != nullptr;
  if (!on || descent.replacing || descent.weighed) return hook.pass_on(keys, stack);

  constexpr Level kLevel = kPlace <= kMapped ? Level::graph : Level::kernel;
  const Rule& rule = rules()[entry.rule];
  const Arguments all = torch::jit::last(*stack, rule.arity + (entry.has_out ? 1 : 0));
  const Arguments arguments = all.slice(0, rule.arity);
  CallSite site{.peer = Peer::eager, .device = at::kCPU, .in_place = entry.in_place};
  if (entry.has_out || entry.in_place) site.out = (entry.has_out ? all.back() : all.front()).toTensor();
  const Verdict verdict = judge(rule, kLevel, site, arguments);
  if (verdict.is_taken()) {
    descent.taken = true;
    if (const auto call = LoggedCall::if_wanted(op, all, verdict)) call->log();
    Stack results = replace(rule, kLevel, site, arguments);
    torch::jit::drop(*stack, all.size());
    std::move(results.begin(), results.end(), std::back_inserter(*stack));
    return;
  }
  if (kLevel == Level::kernel && descent.open) return hook.pass_on(keys, stack);

  // A call that stays with stock is logged once, and not at all if a part of it is taken further down.
  const auto call = descent.open ? std::nullopt : LoggedCall::if_wanted(op, all, verdict);
  const Descent outer = descent;
  const auto leave = c10::make_scope_exit([&] { descent = {outer.open, outer.weighed, outer.taken || descent.taken}; });
  descent = {true, verdict.outcome == Verdict::Outcome::no_gain, false};
  hook.pass_on(keys, stack);
  if (call && !descent.taken) call->log();
}

// Nothing if this torch lacks the overload, or has given it other arguments.
std::optional<c10::OperatorHandle> overload_of(const Rule& rule) {
  const auto op = find_aten_overload(rule.overload);
  if (!op) return std::nullopt;
  const auto& arguments = op->schema().arguments();
  return arguments.size() - (arguments.back().is_out() ? 1 : 0) == rule.arity ? op : std::nullopt;
}

void install_all() {
  for (size_t number = 0; number < rules().size(); ++number) {
    const auto op = overload_of(rules()[number]);
    if (!op) continue;
    const bool has_out = op->schema().arguments().back().is_out();
    hooked.emplace(*op, Hooked{number, has_out, !has_out && op->schema().is_mutable()});
  }
  // The table is complete before any hook can read it.
  for (auto& row : hooked) {
    const Keys keys = rules()[row.second.rule].keys;
    const auto add = [&](Place place, DispatchKey key, torch::CppFunction kernel) {
      if (!row.first.hasKernelForDispatchKey(key)) return;
      row.second.hooks.at(place) = new Interposer(row.first, key);
      row.second.hooks.at(place)->install(std::move(kernel));
    };
    using torch::CppFunction;
    if (keys != Keys::cuda) {
      add(kGraph, keys <= Keys::transformed ? DispatchKey::CompositeImplicitAutograd : DispatchKey::Autograd,
          CppFunction::makeFromBoxedFunction<intercept<kGraph>>());
    }
    if (keys == Keys::transformed)
      add(kMapped, DispatchKey::FuncTorchBatchedDecomposition,
          CppFunction::makeFromBoxedFunction<intercept<kMapped>>());
    if (keys == Keys::both) add(kCpu, DispatchKey::CPU, CppFunction::makeFromBoxedFunction<intercept<kCpu>>());
    if (keys >= Keys::both) add(kCuda, DispatchKey::CUDA, CppFunction::makeFromBoxedFunction<intercept<kCuda>>());
  }
}

void install_hooks() {
  static std::once_flag once;
  std::call_once(once, install_all);
}

// Returns the number by which `select` takes these operators. That of none is -1.
int64_t add_selection(const std::vector<std::string>& names) {
  if (names.empty()) return -1;
  const std::lock_guard lock(selections_mutex);
  Selected& flags = selections.emplace_back();
  for (const Rule& rule : rules()) flags.push_back(std::count(names.begin(), names.end(), rule.name) != 0);
  return static_cast<int64_t>(selections.size()) - 1;
}

void select_rules(int64_t number) {
  if (number >= 0) install_hooks();
  const std::lock_guard lock(selections_mutex);
  selected = number >= 0 ? &selections.at(number) : nullptr;
}

// The name and the overload of each rule that this torch can take.
std::tuple<std::vector<std::string>, std::vector<std::string>> list_rules() {
  std::vector<std::string> names;
  std::vector<std::string> overloads;
  for (const Rule& rule : rules()) {
    if (!overload_of(rule)) continue;
    names.emplace_back(rule.name);
    overloads.emplace_back(rule.overload);
  }
  return {names, overloads};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchops, library) {
  library.def("_install_hooks() -> ()", install_hooks);
  library.def("_add_selection(str[] names) -> int", add_selection);
  library.def("_select(int selection) -> ()", select_rules);
  library.def("_rules() -> (str[], str[])", list_rules);
}

}  // namespace torchops
