// sum, mean and nansum, and their public gradients.
#include <ATen/OpMathType.h>
#include <ATen/TensorIterator.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/autocast_mode.h>
#include <ATen/ops/empty_like.h>

#include "ops/reductions/records.h"
#include "ops/support/copy.h"
#include "ops/support/planning.h"

namespace torchops {
namespace {

constexpr const char* kSumNames[] = {"sum", "mean", "nansum"};

Tensor stock_sum(SumKind kind, const Tensor& x, at::IntArrayRef dim, bool keepdim, OptionalType dtype) {
  if (kind == SumKind::mean) return at::mean(x, dim, keepdim, dtype);
  if (kind == SumKind::sum) return at::sum(x, dim, keepdim, dtype);
  return x.is_complex() ? at::sum(at::where(x.isnan(), 0, x), dim, keepdim, dtype) : at::nansum(x, dim, keepdim, dtype);
}

// Whether nothing converts, differentiates or traces what is done with a gradient.
bool is_plain(const Tensor& g, at::ScalarType type) {
  return g.scalar_type() == type && is_blas_type(type) && !needs_graph(g) && !at::isTensorSubclassLike(g) &&
         !is_transformed(g) && !g._is_zerotensor() && !g.is_neg() && !g.is_conj();
}

// The gradient of a sum, in the fewest calls. With `owned`, g is given up, and is fresh unless others can see it.
Tensor broadcast_plainly(const Tensor& g, const Dims& dims, bool owned = false) {
  Tensor fresh = g;
  if (!owned || g.storage().use_count() != 1 || g.storage().nbytes() != g.nbytes() ||
      !g.is_non_overlapping_and_dense()) {
    fresh = at::empty_like(g);
    copy_values(g, fresh);
  }
  const at::IntArrayRef sizes = C10_AS_INTARRAYREF_SLOW(dims.input_sizes());
  at::DimVector strides;
  int64_t axis = 0;
  for (size_t d = 0; d < sizes.size(); ++d) {
    strides.push_back(dims.has(d) ? 0 : fresh.stride(axis));
    if (!dims.has(d) || dims.keepdim()) ++axis;
  }
  return fresh.as_strided(sizes, strides);
}

// A broadcast view of a fresh tensor of the result's size.
template <SumKind kKind>
struct BroadcastGrad {
  static constexpr const char* name = kKind == SumKind::sum ? "sum_grad" : "mean_grad";

  static Tensor kernel(const Tensor& g, Sizes sizes, at::IntArrayRef dim, bool keepdim, OptionalType dtype) {
    for (const auto& size : sizes) {
      TORCH_SYM_CHECK(size.sym_ge(0), "torchops.", name, ": input_sizes ", sizes, " has a negative size");
    }
    const Dims dims(name, dim, sizes, keepdim);
    dims.check_result(name, "out_grad", g);
    if (g.is_meta() && explaining()) report("dx", {"view", "a broadcast of a tensor of the result's size"});
    const at::ScalarType type = dtype.value_or(g.scalar_type());
    if (kKind == SumKind::sum && is_plain(g, type)) return broadcast_plainly(g, dims);
    const Tensor share = kKind == SumKind::sum ? as_gradient(g, type, /*copy=*/true)
                                               : as_gradient(divide(g, type, dims.length().max(1)), type);
    return dims.unsqueeze(share).expand_symint(sizes);
  }

  static Tensor divide(const Tensor& g, at::ScalarType type, const c10::SymInt& length) {
    const auto is_integer = [](at::ScalarType t) { return c10::isIntegralType(t, /*includeBool=*/true); };
    if (is_integer(g.scalar_type()) && is_integer(type)) return g.to(at::kLong).div(length, "trunc");
    // ATen divides a half type in fp32 by itself, but has no arithmetic on the 8-bit types.
    const auto computable = [](at::ScalarType t) { return c10::isFloat8Type(t) ? at::kFloat : t; };
    return g.to(at::promote_types(computable(g.scalar_type()), computable(type))).div(length);
  }
};

template <SumKind kKind>
struct Sum {
  static constexpr const char* name = kSumNames[static_cast<int>(kKind)];

  static Tensor kernel(const Tensor& x, at::IntArrayRef dim, bool keepdim, OptionalType dtype) {
    return sum_kernel(kKind, x, Dims(name, dim, x.sym_sizes(), keepdim), dtype, dense_strides(x));
  }

  static Tensor stock(const Tensor& x, at::IntArrayRef dim, bool keepdim, OptionalType dtype) {
    return stock_sum(kKind, x, dim, keepdim, dtype);
  }

  struct Function : torch::autograd::Function<Function> {
    static Tensor forward(AutogradContext* ctx, const Tensor& x, at::IntArrayRef dim, bool keepdim,
                          OptionalType dtype) {
      ctx->saved_data["sizes"] = x.sym_sizes();
      ctx->saved_data["dim"] = dim;
      ctx->saved_data["keepdim"] = keepdim;
      ctx->saved_data["dtype"] = x.scalar_type();
      return call_below_autograd<Sum>(x, dim, keepdim, dtype);
    }

    static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
      auto& data = ctx->saved_data;
      const Tensor& g = grads[0];
      const SizeVector sizes = data["sizes"].toSymIntVector();
      const at::DimVector dim = data["dim"].toDimVector();
      const bool keepdim = data["keepdim"].toBool();
      const at::ScalarType type = data["dtype"].toScalarType();
      const Tensor dx = kKind == SumKind::sum && is_plain(g, type)
                            ? broadcast_plainly(g, Dims(name, dim, sizes, keepdim), g.use_count() == 1)
                            : BroadcastGrad<kKind>::kernel(g, sizes, dim, keepdim, type);
      return {dx, Tensor(), Tensor(), Tensor()};
    }
  };

  static Tensor record(const Tensor& x, at::IntArrayRef dim, bool keepdim, OptionalType dtype) {
    if constexpr (kKind == SumKind::nansum) {
      // The record has to mark the NaNs of what is summed, so any real conversion comes first.
      const at::ScalarType type = dtype.value_or(x.scalar_type());
      if (!is_blas_type(x.scalar_type()) || !is_blas_type(type)) return stock(x, dim, keepdim, dtype);
      return record_selective(Selective::nansum, type == at::toOpMathType(x.scalar_type()) ? x : x.to(type), dim,
                              keepdim, dtype);
    } else {
      return Function::apply(x, dim, keepdim, dtype);
    }
  }
};

// On a GPU, torch's autocast gives `sum` an fp32 result unless a dtype is named. It leaves the others alone.
Tensor autocast_sum(const Tensor& x, at::IntArrayRef dim, bool keepdim, OptionalType dtype) {
  const c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::AutocastCUDA);
  if (!dtype && at::autocast::is_eligible(x, at::kCUDA)) dtype = at::kFloat;
  return call<Sum<SumKind::sum>>(x, dim, keepdim, dtype);
}

struct NansumGrad {
  static constexpr const char* name = "nansum_grad";
  static Tensor kernel(const Tensor& x, const Tensor& out_grad, at::IntArrayRef dim, bool keepdim) {
    const Dims dims(name, dim, x.sym_sizes(), keepdim);
    dims.check_result(name, "out_grad", out_grad);
    const Tensor g = as_gradient(out_grad, x.scalar_type());
    check_alike(name, "out_grad", g, "x", x);
    if (is_blas_type(x.scalar_type())) return selective_gradient(Selective::nansum, x, {}, g, dims);
    TORCH_CHECK(c10::isIntegralType(x.scalar_type(), /*includeBool=*/true), "torchops.nansum_grad: x cannot be ",
                x.scalar_type());
    return g.new_empty_strided_symint(x.sym_sizes(), dense_strides(x)).copy_(dims.unsqueeze(g));
  }
};

}  // namespace

Tensor sum_kernel(SumKind kind, const Tensor& x, const Dims& dims, OptionalType dtype, Sizes layout,
                  const Tensor& record) {
  const at::ScalarType type = dtype.value_or(x.scalar_type());
  // Integer sums, with their promotion and their refusals, and empty ones are torch's.
  if (!is_blas_type(type) || TORCH_GUARD_OR_FALSE(x.sym_numel().sym_eq(0))) {
    return stock_sum(kind, x, dims.list(), dims.keepdim(), dtype);
  }
  // Planning would take longer than so small a sum.
  if (x.is_cpu() && kind == SumKind::sum && x.numel() < at::internal::GRAIN_SIZE)
    return stock_sum(kind, x, dims.list(), dims.keepdim(), dtype).contiguous();
  // Torch converts first and then sums. Widening a half type to fp32 is what the kernels do anyway.
  // ATen's sum and mean convert for themselves.
  const bool direct = (x.is_cpu() && kind != SumKind::nansum && is_blas_type(x.scalar_type())) ||
                      (is_blas_type(x.scalar_type()) && type == at::toOpMathType(x.scalar_type()));
  Tensor out = at::empty_symint(dims.result_sizes(), x.options().dtype(type));
  run_sum({dims, layout, direct ? x : x.to(type), out, record, {}, {}}, kind);
  return out;
}

Tensor sum(const Tensor& x, at::IntArrayRef dim, bool keepdim) {
  return call<Sum<SumKind::sum>>(x, dim, keepdim, OptionalType(x.scalar_type()));
}

TORCH_LIBRARY_FRAGMENT(torchops, library) {
  constexpr const char* kForward = "(Tensor x, int[1] dim=[], bool keepdim=False, *, ScalarType? dtype=None) -> Tensor";
  define<Sum<SumKind::sum>>(library, kForward);
  define<Sum<SumKind::mean>>(library, kForward);
  define<Sum<SumKind::nansum>>(library, kForward);
  library.impl("sum", torch::dispatch(c10::DispatchKey::AutocastCUDA, TORCH_FN(autocast_sum)));

  constexpr const char* kBroadcast =
      "(Tensor out_grad, SymInt[] input_sizes, int[1] dim=[], bool keepdim=False, *, ScalarType? dtype=None) -> Tensor";
  define_composite<BroadcastGrad<SumKind::sum>>(library, kBroadcast);
  define_composite<BroadcastGrad<SumKind::mean>>(library, kBroadcast);
  define_composite<NansumGrad>(library, "(Tensor x, Tensor out_grad, int[1] dim=[], bool keepdim=False) -> Tensor");
}

}  // namespace torchops
