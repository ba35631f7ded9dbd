#include "ops/override/log.h"

#include <ATen/core/Tensor.h>
#include <torch/library.h>

#include <map>
#include <mutex>

namespace torchops::override {
namespace {

struct Entry {
  const Rule* rule;
  Verdict verdict;
  std::string shapes;
  int64_t calls = 0;
  // Of the first call, if they are kept: its arguments; and the name and arguments of its replacement.
  torch::jit::Stack arguments, replacement;
};

// Past this many distinct calls, new shapes are tallied together, so that a long run's log stays small.
constexpr size_t kCapacity = 4096;

std::atomic<bool> is_open{false};
std::mutex mutex;
bool keeps_arguments = false;
std::map<std::string, Entry> entries;

void open_log(bool keep) {
  const std::lock_guard lock(mutex);
  TORCH_CHECK(!is_open, "torchops: calls are already being logged, by compare or by `python -m torchops run`");
  keeps_arguments = keep;
  is_open = true;
}

// Returns (name, overload, shapes, taken, reason, calls, arguments, replacement) for each distinct call.
void close_log(const c10::OperatorHandle& /*op*/, torch::jit::Stack* stack) {
  const std::lock_guard lock(mutex);
  is_open = false;
  c10::impl::GenericList rows(c10::AnyType::get());
  for (auto& [key, e] : entries) {
    rows.push_back(c10::ivalue::Tuple::create({e.rule->name, e.rule->overload, e.shapes, e.verdict.taken,
                                               e.verdict.reason, e.calls, c10::ivalue::Tuple::create(e.arguments),
                                               c10::ivalue::Tuple::create(e.replacement)}));
  }
  entries.clear();
  stack->emplace_back(rows);
}

}  // namespace

void log_call(const Rule& rule, Arguments arguments, const Verdict& verdict) {
  if (!is_open) return;
  std::ostringstream shapes;
  std::ostringstream details;
  for (const c10::IValue& argument : arguments) {
    const at::Tensor t = argument.isTensor() ? argument.toTensor() : at::Tensor();
    if (argument.isIntList()) shapes << " dim=" << argument.toIntVector();
    if (!argument.isTensor() && !argument.isSymInt()) details << ' ' << argument;
    // Traced and nested tensors have no plain sizes.
    if (!t.defined() || t.is_nested() || t.unsafeGetTensorImpl()->has_symbolic_sizes_strides()) continue;
    shapes << (shapes.tellp() == 0 ? c10::getDtypeNames(t.scalar_type()).first : "") << ' ' << t.sizes();
    if (t.layout() == at::kStrided) details << t.strides() << t.device() << is_differentiated(t);
  }

  const std::lock_guard lock(mutex);
  if (!is_open) return;
  const std::string kind = c10::str(rule.name, '.', rule.overload, ' ', verdict.reason);
  const std::string key = kind + shapes.str() + details.str();
  const bool fits = entries.size() < kCapacity || entries.count(key) != 0;
  const auto [place, is_new] =
      entries.try_emplace(fits ? key : kind, Entry{&rule, verdict, fits ? shapes.str() : "other shapes"});
  Entry& entry = place->second;
  ++entry.calls;
  if (!is_new || !fits || !keeps_arguments || !verdict.taken) return;
  for (const c10::IValue& argument : arguments) {
    entry.arguments.push_back(argument);
    if (!argument.isTensor()) continue;
    const at::Tensor& t = argument.toTensor();
    entry.arguments.back() = t.tensor_data().set_requires_grad(is_differentiated(t));
  }
  entry.replacement = entry.arguments;
  rule.adapt(entry.replacement);
  entry.replacement.insert(entry.replacement.begin(), rule.replacement);
}

TORCH_LIBRARY_FRAGMENT(torchops, library) {
  library.def("_open_log(bool keep_arguments) -> ()", open_log);
  library.def("_close_log() -> Any[]", torch::CppFunction::makeFromBoxedFunction<close_log>());
}

}  // namespace torchops::override
