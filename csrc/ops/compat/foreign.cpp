#include "ops/compat/foreign.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <c10/core/InferenceMode.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include "ops/compat/dispatcher.h"
#include "ops/runtime/schedule.h"

namespace torchops {
namespace {

// Newer versions of torch have no named tensors.
template <class T>
auto ask_for_names(const T& t, int /*preferred*/) -> decltype(t.has_names()) {
  return t.has_names();
}
template <class T>
bool ask_for_names(const T& /*t*/, int64_t /*fallback*/) {
  return false;
}

}  // namespace

bool is_foreign(const at::Tensor& t) {
  if (t.is_nested() || t.layout() != at::kStrided) return true;
  if (!t.key_set().has(c10::DispatchKey::Python)) return false;
  // Only Python can tell one subclass from another.
  static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("torchops::_is_foreign", "");
  return call_python(op, {t})[0].toBool();
}

bool is_plain(const at::Tensor& t) {
  const c10::DispatchKeySet keys =
      t.is_meta() ? t.key_set().remove_backend(c10::BackendComponent::MetaBit) : t.key_set();
  return (keys & at::kTensorSubclassLike).empty() && !t.is_nested() && t.layout() == at::kStrided &&
         !t._is_zerotensor() && !t.unsafeGetTensorImpl()->has_symbolic_sizes_strides();
}

bool has_names(const at::Tensor& t) { return ask_for_names(t, 0); }

bool may_be_recomputed() {
  // Forward-mode AD is off only within a Function's forward, and in inference mode.
  const bool in_function = !c10::AutogradState::get_tls_state().get_fw_grad_mode() && !c10::InferenceMode::is_enabled();
  return in_function || torch::autograd::get_current_graph_task_id() != -1 ||
         at::SavedTensorDefaultHooks::get_hooks(/*ignore_is_tracing=*/true);
}

void note_tracing() {
  static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("torchops::_note_tracing", "");
  if (recording() == nullptr) call_python(op, {});
}

// Their kernels are in Python.
TORCH_LIBRARY_FRAGMENT(torchops, library) {
  library.def("_is_foreign(Tensor t) -> bool");
  library.def("_note_tracing() -> ()");
}

}  // namespace torchops
