#include "ops/switch/log.h"

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/library.h>

#include <map>
#include <mutex>

#include "ops/compat/foreign.h"
#include "ops/compat/transforms.h"

namespace torchops {
namespace {

struct Entry {
  LoggedCall first;
  int64_t calls = 0;
};

// Past this many distinct calls, new shapes are tallied together, so that a long run's log stays small.
constexpr size_t kLogCapacity = 4096;

std::atomic<bool> is_open{false};
std::mutex log_mutex;
std::atomic<bool> keeps_arguments{false};
std::map<std::string, Entry> entries;

std::string short_name(const c10::OperatorName& op) { return op.name.substr(op.name.rfind(':') + 1); }

// Gives a tensor of the log's its own memory, with the same strides and alignment, since the program may overwrite the
// operand before the call is replayed.
void copy_memory(const at::Tensor& t) {
  if (!t.defined() || !is_plain(t) || t.is_meta() || t.numel() == 0 || is_torch_func_active()) return;
  constexpr int64_t kAlignmentBytes = 256;
  const int64_t offset = t.storage_offset() % (kAlignmentBytes / t.element_size());
  const int64_t begin = (t.storage_offset() - offset) * t.element_size();
  const auto bytes =
      static_cast<int64_t>(at::detail::computeStorageNbytes(t.sizes(), t.strides(), t.itemsize(), offset));
  const at::Tensor memory = t.new_empty({0}, at::kByte).set_(t.storage(), begin, {bytes}, {1}).clone();
  t.unsafeGetTensorImpl()->set_storage_keep_dtype(memory.storage());
  t.unsafeGetTensorImpl()->set_storage_offset(offset);
}

void open_log(bool keep) {
  const std::lock_guard lock(log_mutex);
  keeps_arguments = keep;
  is_open = true;
}

// Returns (name, overload, shapes, taken, reason, calls, arguments) for each distinct call.
void close_log(const c10::OperatorHandle& /*op*/, torch::jit::Stack* stack) {
  const std::lock_guard lock(log_mutex);
  is_open = false;
  c10::impl::GenericList rows(c10::AnyType::get());
  for (auto& [key, entry] : entries) {
    const LoggedCall& call = entry.first;
    rows.push_back(
        c10::ivalue::Tuple::create({short_name(call.op), call.op.overload_name, call.shapes, call.verdict.is_taken(),
                                    call.verdict.reason, entry.calls, c10::ivalue::Tuple::create(call.arguments)}));
  }
  entries.clear();
  stack->emplace_back(rows);
}

}  // namespace

std::optional<LoggedCall> LoggedCall::if_wanted(const c10::OperatorHandle& op, Arguments arguments,
                                                const Verdict& verdict) {
  // What tracers run is no call of the program's.
  if ((!is_open && recording() == nullptr) ||
      c10::impl::TorchDispatchModeTLS::get_mode(c10::impl::TorchDispatchModeKey::FAKE))
    return std::nullopt;
  std::ostringstream shapes;
  std::ostringstream details;
  const bool keeps = keeps_arguments && verdict.is_taken();
  bool is_traced = false;
  // Describes a tensor, and returns what is kept of it.
  const auto note = [&](const at::Tensor& t) {
    is_traced |= t.is_meta() && recording() == nullptr;
    // Traced and nested tensors have no plain sizes.
    if (!t.is_nested() && !t.unsafeGetTensorImpl()->has_symbolic_sizes_strides()) {
      shapes << (shapes.tellp() == 0 ? c10::getDtypeNames(t.scalar_type()).first : "") << ' ' << t.sizes();
      if (t.layout() == at::kStrided) details << t.strides() << t.device() << is_differentiated(t);
    }
    return keeps ? t.tensor_data().set_requires_grad(is_differentiated(t) && !t.is_inference()) : t;
  };
  const bool has_equation = arguments[0].isString();
  torch::jit::Stack kept;
  for (const c10::IValue& argument : arguments) {
    if (argument.isTensorList()) {
      std::vector<at::Tensor> tensors = argument.toTensorVector();
      std::transform(tensors.begin(), tensors.end(), tensors.begin(), note);
      kept.emplace_back(tensors);
    } else if (argument.isTensor()) {
      kept.push_back(argument.toTensor().defined() ? note(argument.toTensor()) : argument);
    } else {
      kept.push_back(argument);
      if (argument.isIntList() && !argument.toIntList().empty() && !has_equation)
        shapes << " dim=" << argument.toIntVector();
      if (!argument.isSymInt()) details << ' ' << argument;
    }
  }
  if (is_traced) return std::nullopt;
  if (has_equation) shapes << ' ' << arguments[0].toStringRef();
  if (!keeps) kept.clear();
  return LoggedCall{op.operator_name(), verdict, shapes.str(), details.str(), std::move(kept)};
}

void LoggedCall::log() const {
  if (Recording* explained = recording()) {
    return explained->steps.push_back(
        {c10::str(short_name(op), ' ', shapes), {verdict.is_taken() ? "torchops" : "stock", verdict.reason}});
  }
  std::unique_lock lock(log_mutex);
  if (!is_open) return;
  const std::string kind = c10::str(op, ' ', verdict.reason);
  const std::string key = kind + shapes + details;
  if (entries.size() >= kLogCapacity && entries.count(key) == 0) {
    ++entries.try_emplace(kind, Entry{{op, verdict, "other shapes"}}).first->second.calls;
    return;
  }
  if (++entries.try_emplace(key, Entry{*this}).first->second.calls > 1) return;
  lock.unlock();  // The entry shares these tensors.
  for (const c10::IValue& argument : arguments) {
    if (argument.isTensor()) copy_memory(argument.toTensor());
    if (!argument.isTensorList()) continue;
    for (const at::Tensor& t : argument.toTensorVector()) copy_memory(t);
  }
}

TORCH_LIBRARY_FRAGMENT(torchops, library) {
  library.def("_open_log(bool keep_arguments) -> ()", open_log);
  library.def("_close_log() -> Any[]", torch::CppFunction::makeFromBoxedFunction<close_log>());
}

}  // namespace torchops
