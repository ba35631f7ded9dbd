#include "ops/compat/transforms.h"

#include <ATen/functorch/BatchedTensorImpl.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>

#include "ops/compat/dispatcher.h"
#include "ops/support/tensors.h"

namespace torchops {
namespace {

class TransformedNode : public torch::autograd::Node {
 public:
  TransformedNode(const char* name, BackwardFunction backward) : name_(name), backward_(std::move(backward)) {}

  std::string name() const override { return c10::str("torchops::", name_, " backward"); }

  void save(const Tensors& tensors, const Tensors& results) {
    for (const Tensor& t : tensors) {
      const bool is_result = std::any_of(results.begin(), results.end(), [&](const Tensor& r) { return r.is_same(t); });
      saved_.emplace_back(t, is_result);
    }
  }

  void release_variables() override {
    const std::lock_guard lock(mutex_);
    for (torch::autograd::SavedVariable& each : saved_) each.reset_data();
  }

 protected:
  Tensors apply(Tensors&& gradients) override {
    const std::lock_guard lock(mutex_);
    Tensors tensors;
    for (const torch::autograd::SavedVariable& each : saved_) tensors.push_back(each.unpack(getptr()));
    Tensors results =
        backward_(std::move(gradients), tensors, [&](size_t input) { return task_should_compute_output(input); });
    results.resize(num_outputs());
    return results;
  }

 private:
  const char* name_;
  BackwardFunction backward_;
  std::vector<torch::autograd::SavedVariable> saved_;
};

// Torch 2.11 holds its nodes by shared pointers, and 2.16 by intrusive ones.
template <class Own, class... Args>
auto make_node(Args&&... args) {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Own>) {
    return c10::make_intrusive<Own>(std::forward<Args>(args)...);
  } else {
    return std::shared_ptr<Own>(new Own(std::forward<Args>(args)...), [](auto* node) { deleteNode(node); });
  }
}

bool is_tracked(const Tensor& t) { return t.key_set().has(c10::DispatchKey::FuncTorchGradWrapper); }

Tensor without_mappings(Tensor t) {
  while (const auto* mapped = at::functorch::maybeGetBatchedImpl(t)) t = mapped->value();
  return t;
}

}  // namespace

bool is_torch_func_active() {
  return c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerBackMode);
}

Tensor innermost(const Tensor& t) {
  static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("torchops::_unwrap", "");
  Tensor inner = without_mappings(t);
  while (is_tracked(inner)) inner = without_mappings(call_python(op, {inner})[0].toTensor());
  return inner;
}

bool may_be_differentiated(const Tensor& t) {
  const Tensor inner = without_mappings(t);
  // A tracer's wrapper may hide any of the others.
  const bool is_wrapped = is_tracked(inner) || inner.key_set().has(c10::DispatchKey::Functionalize);
  return (is_wrapped && is_torch_func_active()) || (at::GradMode::is_enabled() && inner.requires_grad()) ||
         tangent_of(inner).defined();
}

void Mapping::consider(const Tensor& t) {
  const auto* mapped = at::functorch::maybeGetBatchedImpl(t);
  if (mapped == nullptr || mapped->level() <= level_) return;
  level_ = mapped->level();
  size_ = mapped->value().sym_size(mapped->bdim());
}

bool Mapping::is_running() const {
  static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("torchops::_transform_level", "");
  const int64_t running = call_python(op, {})[0].toInt();
  TORCH_CHECK(level_ <= running, "torchops: a tensor has escaped from the function that vmap was mapping");
  return level_ == running;
}

bool Mapping::maps(const Tensor& t) const {
  const auto* mapped = at::functorch::maybeGetBatchedImpl(t);
  return mapped != nullptr && mapped->level() == level_;
}

bool Mapping::is_empty() const { return TORCH_GUARD_OR_FALSE(size_.sym_eq(0)); }

Tensor Mapping::unwrap(const Tensor& t, int64_t rank) const {
  if (!maps(t)) return with_rank(t, rank + 1);
  const auto* mapped = at::functorch::unsafeGetBatchedImpl(t);
  Tensor view = mapped->bdim() == 0 ? mapped->value() : mapped->value().movedim(mapped->bdim(), 0);
  while (view.dim() <= rank) view = view.unsqueeze(1);
  return view;
}

Tensor Mapping::wrap(const Tensor& result) const {
  if (result.dim() == 1 && TORCH_GUARD_OR_FALSE(result.sym_size(0).sym_eq(0))) return result;
  if (is_one(result.sym_size(0)) && !is_one(size_)) return result.squeeze(0);
  return at::functorch::makeBatched(result, 0, level_);
}

void attach_node(const char* name, const Tensors& inputs, const Tensors& results, BackwardFunction backward,
                 c10::function_ref<Tensors()> finish) {
  if (!at::GradMode::is_enabled() || !torch::autograd::any_variable_requires_grad(inputs)) {
    finish();
    return;
  }
  const auto node = make_node<TransformedNode>(name, std::move(backward));
  node->set_next_edges(torch::autograd::collect_next_edges(inputs));
  for (const Tensor& result : results)
    torch::autograd::set_history(result.is_floating_point() || result.is_complex() ? result : Tensor(), node);
  node->save(finish(), results);
}

// Their kernels are in Python, because torch's headers for them need a JSON library that it does not ship.
TORCH_LIBRARY_FRAGMENT(torchops, library) {
  library.def("_transform_level() -> int");
  library.def("_unwrap(Tensor t) -> Tensor");
}

}  // namespace torchops
