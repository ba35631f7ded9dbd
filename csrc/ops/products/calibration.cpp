// What benchmarks/calibrate.py asks of the planners: a product's estimate with other constants in the profile.
#include <ATen/EmptyTensor.h>

#include <cstddef>
#include <cstring>

#include "ops/products/product.h"
#include "ops/runtime/schedule.h"
#include "strided/profiles/profile.h"

namespace torchops {
namespace {

using namespace strided;

// The fitted constants are those that lead a profile.
constexpr int64_t kConstants = offsetof(Profile, device) / sizeof(double);

// For each row of `trials`, the microseconds of x y, or of the one pass that gives both of its gradients. The route is
// the one that `routes` forces, and the estimate is NaN where that does not apply. It must be called while a schedule
// is being recorded.
Tensor estimates(const Tensor& x, const Tensor& y, bool gradients, const Tensor& trials) {
  const ProductOptions options{"_estimates"};
  const SizeVector sizes = product_sizes(options, x, y, {});
  TORCH_CHECK(recording() != nullptr && x.is_meta() && is_blas_type(x.scalar_type()) && x.numel() != 0 &&
                  y.numel() != 0 && trials.is_cpu() && trials.scalar_type() == at::kDouble && trials.is_contiguous() &&
                  trials.dim() == 2 && trials.size(1) == kConstants,
              "torchops._estimates takes meta operands, and rows of ", kConstants, " doubles");
  const Tensor out = at::detail::empty_meta(c10::asIntArrayRefUnchecked(sizes), x.scalar_type());
  const auto gradient_of = [](const Tensor& t) { return t.new_empty_strided_symint(t.sym_sizes(), dense_strides(t)); };
  const Tensor dx = gradient_of(x);
  const Tensor dy = gradient_of(y);
  const Backward t = backward_of(out, x, y, dx, dy, false, false);
  const Multiplication forward{t[gemm::fused::X], t[gemm::fused::Y], t[gemm::fused::G]};
  Target target = target_for(x);
  target.tf32 = target.tf32 && forward.may_take_tf32();
  const auto if_forced = [&](const auto& plan) {
    return plan && plan->route == target.named ? plan->microseconds : NAN;
  };

  Profile trial = target.profile();
  target.trial_profile = &trial;
  Tensor times = trials.new_empty({trials.size(0)});
  for (int64_t row = 0; row < trials.size(0); ++row) {
    std::memcpy(&trial, trials.const_data_ptr<double>() + row * kConstants, kConstants * sizeof(double));
    times.data_ptr<double>()[row] =
        gradients ? if_forced(gemm::fused::choose(describe_gradients(t, false), target, HUGE_VAL))
                  : if_forced(gemm::make_schedule(describe_product(forward.a, forward.b, forward.c, {}), target).plan);
  }
  return times;
}

// The architecture of the GPU that a schedule is being recorded for.
std::string architecture() {
  TORCH_CHECK(recording() != nullptr, "torchops._architecture must be called while a schedule is being recorded");
  return name_of(target_for(at::kMeta, at::kFloat).architecture);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchops, library) {
  library.def("_estimates(Tensor x, Tensor y, bool gradients, Tensor trials) -> Tensor", estimates);
  library.def("_architecture() -> str", architecture);
}

}  // namespace torchops
