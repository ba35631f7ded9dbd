#include "ops/compat/gradients.h"

#include <ATen/ops/ones.h>
#include <torch/csrc/autograd/function.h>
#include <torch/library.h>

namespace torchops {
namespace {

// Calls the autograd node of `function` on a lower triangle of ones directly, whatever modes the caller is under.
at::Tensor probe(c10::function_ref<at::Tensor(const at::Tensor&)> function, size_t input) {
  const c10::InferenceMode no_inference(false);
  const c10::impl::ForceDispatchKeyGuard plain(c10::default_included_set, c10::default_excluded_set);
  const at::Tensor out =
      function(at::ones({2, 2}, at::TensorOptions(at::kCPU).dtype(at::kFloat)).tril().requires_grad_());
  const at::NoGradGuard no_grad;
  return (*out.grad_fn())({out.detach()})[input];
}

}  // namespace

bool mean_gradient_is_dense() {
  static const bool dense = probe([](const at::Tensor& t) { return t.mean(); }, 0).stride(0) != 0;
  return dense;
}

bool factor_gradient_is_triangular() {
  static const bool triangular =
      probe([](const at::Tensor& t) { return t.detach().cholesky_solve(t); }, 1)[0][1].item<float>() == 0;
  return triangular;
}

TORCH_LIBRARY_FRAGMENT(torchops, library) {
  library.def("_probe_gradients() -> (bool, bool)",
              [] { return std::tuple(mean_gradient_is_dense(), factor_gradient_is_triangular()); });
}

}  // namespace torchops
