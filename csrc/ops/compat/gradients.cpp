#include "ops/compat/gradients.h"

#include <ATen/ops/ones.h>
#include <torch/csrc/autograd/function.h>
#include <torch/library.h>

#include <future>

namespace torchops {
namespace {

// Calls the autograd node of `function` on a lower triangle of ones directly. A new thread has none of the caller's
// modes. It also takes the OpenMP threads that torch starts away with it, and those would make a later fork hang.
at::Tensor probe(c10::function_ref<at::Tensor(const at::Tensor&)> function, size_t input) {
  const auto gradient = [&] {
    const at::Tensor out =
        function(at::ones({2, 2}, at::TensorOptions(at::kCPU).dtype(at::kFloat)).tril().requires_grad_());
    const at::NoGradGuard no_grad;
    return (*out.grad_fn())({out.detach()})[input];
  };
  return std::async(std::launch::async, gradient).get();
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

bool empty_determinant_has_gradient() {
  static const bool defined =
      probe([](const at::Tensor& t) { return t.narrow(0, 0, 0).narrow(1, 0, 0).det(); }, 0).defined();
  return defined;
}

TORCH_LIBRARY_FRAGMENT(torchops, library) {
  library.def("_probe_gradients() -> (bool, bool, bool)", [] {
    return std::tuple(mean_gradient_is_dense(), factor_gradient_is_triangular(), empty_determinant_has_gradient());
  });
}

}  // namespace torchops
