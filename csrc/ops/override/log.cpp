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
  std::vector<c10::IValue> arguments;  // of the first call, if they are kept
  std::vector<bool> differentiated;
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

// Returns (name, overload, shapes, taken, reason, calls, arguments, differentiated) for each distinct call.
void close_log(const c10::OperatorHandle& /*op*/, torch::jit::Stack* stack) {
  const std::lock_guard lock(mutex);
  is_open = false;
  c10::impl::GenericList rows(c10::AnyType::get());
  for (auto& [key, e] : entries) {
    const std::vector<c10::IValue> differentiated(e.differentiated.begin(), e.differentiated.end());
    rows.push_back(c10::ivalue::Tuple::create({e.rule->name, e.rule->overload, e.shapes, e.verdict.taken, e.verdict.reason, e.calls,
                                               c10::ivalue::Tuple::create(e.arguments), c10::ivalue::Tuple::create(differentiated)}));
  }
  entries.clear();
  stack->emplace_back(rows);
}

}  // namespace

void log_call(const Rule& rule, Arguments arguments, const Verdict& verdict) {
  if (!is_open) return;
  std::ostringstream shapes;
  std::ostringstream details;
  std::vector<bool> differentiated;
  for (const c10::IValue& argument : arguments) {
    const at::Tensor t = argument.isTensor() ? argument.toTensor() : at::Tensor();
    differentiated.push_back(t.defined() && at::GradMode::is_enabled() && t.requires_grad());
    if (argument.isIntList()) shapes << " dim=" << argument.toIntVector();
    if (!argument.isTensor() && !argument.isSymInt()) details << ' ' << argument;
    // Traced and nested tensors have no plain sizes.
    if (!t.defined() || t.is_nested() || t.unsafeGetTensorImpl()->has_symbolic_sizes_strides()) continue;
    shapes << (shapes.tellp() == 0 ? c10::getDtypeNames(t.scalar_type()).first : "") << ' ' << t.sizes();
    if (t.layout() == at::kStrided) details << t.strides() << t.device() << differentiated.back();
  }

  const std::lock_guard lock(mutex);
  if (!is_open) return;
  const std::string kind = c10::str(rule.name, '.', rule.overload, ' ', verdict.reason);
  const std::string key = kind + shapes.str() + details.str();
  const bool fits = entries.size() < kCapacity || entries.count(key) != 0;
  const auto [place, is_new] = entries.try_emplace(fits ? key : kind, Entry{&rule, verdict, fits ? shapes.str() : "other shapes"});
  Entry& entry = place->second;
  ++entry.calls;
  if (!is_new || !fits || !keeps_arguments || !verdict.taken) return;
  for (const c10::IValue& argument : arguments) {
    entry.arguments.push_back(argument.isTensor() ? argument.toTensor().tensor_data() : argument);
  }
  entry.differentiated = differentiated;
}

TORCH_LIBRARY_FRAGMENT(torchops, library) {
  library.def("_open_log(bool keep_arguments) -> ()", open_log);
  library.def("_close_log() -> Any[]", torch::CppFunction::makeFromBoxedFunction<close_log>());
}

}  // namespace torchops::override
