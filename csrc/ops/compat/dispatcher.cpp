#include "ops/compat/dispatcher.h"

#include <mutex>

namespace torchops {
namespace {

// The dispatcher hands out only the newest kernel at a key, and the list of all of them is private. An explicit
// instantiation may name private members, so this stops compiling, and does nothing worse, if torch moves the list.
const std::list<c10::impl::AnnotatedKernel>& kernels_at(const c10::OperatorHandle& op, c10::DispatchKey key);

template <auto kDefinition, auto kKernels>
struct KernelLists {
  friend const std::list<c10::impl::AnnotatedKernel>& kernels_at(const c10::OperatorHandle& op, c10::DispatchKey key) {
    return ((op.*kDefinition)->op.*kKernels).at(key);
  }
};
template struct KernelLists<&c10::OperatorHandle::operatorDef_, &c10::impl::OperatorEntry::kernels_>;

// The dispatcher keeps this with each registration, as the name of its file.
constexpr const char* kOrigin = "the torchops switch";

struct IgnoreWarnings : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

}  // namespace

std::optional<c10::OperatorHandle> find_aten_overload(std::string_view name) {
  const size_t dot = std::min(name.find('.'), name.size());
  return c10::Dispatcher::singleton().findSchema(
      {c10::str("aten::", name.substr(0, dot)), std::string(name.substr(std::min(dot + 1, name.size())))});
}

torch::jit::Stack call_python(const c10::OperatorHandle& op, torch::jit::Stack arguments) {
  op.callBoxedForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd, arguments);
  return arguments;
}

Interposer::Interposer(c10::OperatorHandle op, c10::DispatchKey key)
    : op_(std::move(op)), key_(key), library_(torch::Library::IMPL, "aten", key, kOrigin, 0) {}

void Interposer::install(torch::CppFunction kernel) {
  find_next();
  IgnoreWarnings about_overriding;
  const c10::WarningUtils::WarningHandlerGuard guard(&about_overriding);
  library_.impl(toString(op_.operator_name()).c_str(), std::move(kernel).debug(kOrigin));
}

void Interposer::find_next() {
  // A kernel that was found earlier may still be running in another thread.
  static auto& found = *new std::list<c10::SafeKernelFunction>;
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  const auto& kernels = kernels_at(op_, key_);
  const auto ours = std::find_if(kernels.begin(), kernels.end(), [](const auto& k) { return k.debug == kOrigin; });
  const auto next = ours == kernels.end() ? kernels.begin() : std::next(ours);
  TORCH_CHECK_NOT_IMPLEMENTED(next != kernels.end(), op_.operator_name(), " has no kernel left for ", key_);
  next_ = &found.emplace_back(&next->kernel, next->debug, std::make_shared<c10::OperatorHandle>(op_));
}

void Interposer::pass_on(c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const c10::SafeKernelFunction* next = next_;
  try {
    next->callBoxed(op_, keys, stack);
  } catch (const c10::Error& error) {
    // The library that registered it has taken it away. Torch says so only by this error, before it touches the stack.
    if (error.msg() != "SafeKernelFunction has been invalidated " + next->debug()) throw;
    find_next();
    next_.load()->callBoxed(op_, keys, stack);
  }
}

}  // namespace torchops
