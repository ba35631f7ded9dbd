// What torch.func and forward-mode AD ask of an operator, and torch has no public C++ interface for.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

namespace torchops {

using Tensors = std::vector<at::Tensor>;

// False in the kernels beneath the last transform, whose tensors are plain.
bool is_torch_func_active();

inline const at::Tensor& tangent_of(const at::Tensor& t) { return t._fw_grad(/*level=*/0); }

// Whether torch.func is active, or forward AD follows this tensor.
inline bool is_under_transform(const at::Tensor& t) { return is_torch_func_active() || tangent_of(t).defined(); }

// The tensor inside all of torch.func's wrappers.
at::Tensor innermost(const at::Tensor& t);

// Whether anything may differentiate what is computed from t: a transform that wraps it, or autograd beneath them.
bool may_be_differentiated(const at::Tensor& t);

// The innermost vmap that maps any of the tensors that it has considered.
class Mapping {
 public:
  void consider(const at::Tensor& t);

  // Whether it is the transform whose turn it is.
  bool is_running() const;

  bool maps(const at::Tensor& t) const;
  const c10::SymInt& size() const { return size_; }
  bool is_empty() const;

  // A view with one more axis in front of `rank` others. It is the mapped axis, or has size 1 if t is not mapped.
  at::Tensor unwrap(const at::Tensor& t, int64_t rank) const;

  // The reverse, for a result. One that stands for something left out, with sizes [0], stays as it is.
  at::Tensor wrap(const at::Tensor& result) const;

 private:
  int64_t level_ = 0;
  c10::SymInt size_ = 0;
};

// Takes the gradients of the results, the saved tensors, and a test of whether an input's gradient is wanted.
using BackwardFunction = std::function<Tensors(Tensors, const Tensors&, c10::function_ref<bool(size_t)>)>;

// Records an autograd node as torch's own operators do, because torch.func refuses a C++ autograd Function. `finish` is
// called once the results have their history. It may give them tangents, and returns the tensors to save.
void attach_node(const char* name, const Tensors& inputs, const Tensors& results, BackwardFunction backward,
                 c10::function_ref<Tensors()> finish);

}  // namespace torchops
