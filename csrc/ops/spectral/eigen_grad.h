// The gradient operator of eigh and of eig.
#pragma once

#include <ATen/ops/empty.h>

#include "ops/spectral/spectral.h"

namespace torchops {

// R is the routine. The values of a Hermitian matrix are real, and those of any other are complex, as its vectors are.
template <class R, bool kHermitian>
struct EigenGrad : Operator {
  static constexpr const char* name = kHermitian ? "eigh_grad" : "eig_grad";
  static constexpr const char* schema =
      "(Tensor values, Tensor vectors, Tensor? values_grad, Tensor? vectors_grad) -> Tensor";

  static void check(const Tensor& values, const Tensor& v, const OptionalTensor& dvalues, const OptionalTensor& dv) {
    check_square(name, "vectors", v);
    TORCH_CHECK(kHermitian || v.is_complex(), "torchops.", name, ": vectors must be complex, but it is ",
                v.scalar_type());
    check_given(name, "values", values, kHermitian ? real_options(v) : v.options(), with_batch_of(v, {v.sym_size(-1)}));
    check_given(name, "values_grad", dvalues, values.options(), values.sym_sizes());
    check_given(name, "vectors_grad", dv, v.options(), v.sym_sizes());
  }

  static Tensor kernel(const Tensor& values, const Tensor& v, const OptionalTensor& dvalues, const OptionalTensor& dv) {
    check(values, v, dvalues, dv);
    Tensor da = at::empty_symint(v.sym_sizes(), v.options());
    if (!needs_plan(da)) return da;
    const Tensor phases = v.is_complex() && dv ? status_for(v) : Tensor();
    const SmallJob job(routine_of<R>(), {{R::Vectors, v.mH()},
                                         {R::Values, values},
                                         {R::DValues, or_undefined(dvalues)},
                                         {R::DVectors, adjoint_if(true, or_undefined(dv))},
                                         {R::DA, da},
                                         {R::Info, phases}});
    if (!job.run("da")) return da.reset(), stock(values, v, dvalues, dv).contiguous();
    check_phases(phases, name, "eigenvectors");
    return da;
  }

  static Tensor stock(const Tensor& values, const Tensor& v, const OptionalTensor& dvalues, const OptionalTensor& dv) {
    check(values, v, dvalues, dv);
    return eigen_gradient(name, values, v, dvalues, dv, kHermitian);
  }
};

}  // namespace torchops
