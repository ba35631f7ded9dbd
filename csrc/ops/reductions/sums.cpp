// sum, mean and nansum, and their public gradients.
#include <ATen/OpMathType.h>
#include <ATen/TensorIterator.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/autocast_mode.h>

#include "ops/compat/gradients.h"
#include "ops/reductions/records.h"
#include "ops/support/copy.h"

namespace torchops {
namespace {

constexpr const char* kSumNames[] = {"sum", "mean", "nansum"};

Tensor stock_sum(SumKind kind, const Tensor& x, at::IntArrayRef axes, bool keepdim, OptionalType dtype) {
  // DTensor and ONNX do not take an empty list to mean every axis.
  if (axes.empty() && !keepdim && kind != SumKind::nansum)
    return kind == SumKind::sum ? at::sum(x, dtype) : at::mean(x, dtype);
  const at::OptionalIntArrayRef dim = axes.empty() ? at::OptionalIntArrayRef() : axes;
  if (kind == SumKind::mean) return at::mean(x, dim, keepdim, dtype);
  if (kind == SumKind::sum) return at::sum(x, dim, keepdim, dtype);
  return x.is_complex() ? at::sum(at::where(x.isnan(), 0, x), dim, keepdim, dtype) : at::nansum(x, dim, keepdim, dtype);
}

// Whether nothing converts, differentiates or traces what is done with a gradient.
bool is_final(const Tensor& g, at::ScalarType type) {
  return g.scalar_type() == type && !needs_graph(g) && !at::isTensorSubclassLike(g) && !is_transformed(g) &&
         !g._is_zerotensor() && !g.is_neg();
}

// `share` has the result's shape.
Tensor broadcast(const Tensor& share, const Dims& dims) {
  return dims.unsqueeze(share).expand_symint(dims.input_sizes());
}

void mention_view(const Tensor& g) { mention(g, "dx", "view", "a broadcast of a tensor of the result's size"); }

// A broadcast view of a fresh tensor of the result's size.
template <SumKind kKind>
struct BroadcastGrad : Operator {
  static constexpr const char* name = kKind == SumKind::sum ? "sum_grad" : "mean_grad";
  static constexpr const char* schema =
      "(Tensor out_grad, SymInt[] input_sizes, int[1] dim=[], bool keepdim=False, *, ScalarType? dtype=None) -> Tensor";
  static constexpr Autograd autograd = Autograd::composite;

  static Tensor kernel(const Tensor& g, Sizes sizes, at::IntArrayRef dim, bool keepdim, OptionalType dtype) {
    for (const auto& size : sizes) {
      TORCH_SYM_CHECK(size.sym_ge(0), "torchops.", name, ": input_sizes ", sizes, " has a negative size");
    }
    const Dims dims(name, dim, sizes, keepdim);
    dims.check_result(name, "out_grad", g);
    mention_view(g);
    const at::ScalarType type = dtype.value_or(g.scalar_type());
    return broadcast(kKind == SumKind::sum ? as_gradient(g, type, /*copy=*/true) : share_of(g, type, dims), dims);
  }

  static Tensor share_of(const Tensor& g, at::ScalarType type, const Dims& dims) {
    return as_gradient(divide(g, type, dims.length().max(1)), type);
  }

  static Tensor divide(const Tensor& g, at::ScalarType type, const c10::SymInt& length) {
    const auto is_integer = [](at::ScalarType t) { return c10::isIntegralType(t, /*includeBool=*/true); };
    if (is_integer(g.scalar_type()) && is_integer(type)) return g.to(at::kLong).div(length, "trunc");
    // ATen divides a half type in fp32 by itself, but has no arithmetic on the 8-bit types.
    const auto computable = [](at::ScalarType t) { return c10::isFloat8Type(t) ? at::kFloat : t; };
    return g.to(at::promote_types(computable(g.scalar_type()), computable(type))).div(length);
  }
};

// What autograd hands back: a view where the running torch's gradient is one, and otherwise dense, as its is.
Tensor gradient_of(SumKind kind, const Tensor& g, at::ScalarType type, const Dims& dims) {
  using Mean = BroadcastGrad<SumKind::mean>;
  if (kind == SumKind::sum || !mean_gradient_is_dense()) {
    mention_view(g);
    return broadcast(kind == SumKind::sum ? as_gradient(g, type) : Mean::share_of(g, type, dims), dims);
  }
  mention(g, "dx", "expand", "the result's gradient, divided and broadcast");
  if (g.is_cuda() && is_final(g, type) && is_real_floating(type) && g.numel() * dims.length() != 0)
    return expand_scaled(broadcast(g, dims), 1 / static_cast<double>(dims.length().expect_int()));
  return broadcast(Mean::share_of(g, type, dims), dims).clone();
}

template <SumKind kKind>
struct Sum : Operator {
  static constexpr const char* name = kSumNames[static_cast<int>(kKind)];
  static constexpr const char* schema =
      "(Tensor x, int[1] dim=[], bool keepdim=False, *, ScalarType? dtype=None) -> Tensor";

  static Tensor kernel(const Tensor& x, at::IntArrayRef dim, bool keepdim, OptionalType dtype) {
    return sum_kernel(kKind, x, Dims(name, dim, x.sym_sizes(), keepdim), dtype, dense_strides(x));
  }

  static Tensor stock(const Tensor& x, at::IntArrayRef dim, bool keepdim, OptionalType dtype) {
    return stock_sum(kKind, x, dim, keepdim, dtype);
  }

  static auto saved(const Tensor& /*out*/, const Tensor& x, at::IntArrayRef dim, bool keepdim, OptionalType /*dtype*/) {
    return std::tuple(x.sym_sizes().vec(), dim.vec(), keepdim, x.scalar_type());
  }

  static Tensor backward(const Backprop& back, const SizeVector& sizes, const std::vector<int64_t>& dim, bool keepdim,
                         at::ScalarType type) {
    return gradient_of(kKind, back[0], type, Dims(name, dim, sizes, keepdim));
  }

  static Tensor record(const Tensor& x, at::IntArrayRef dim, bool keepdim, OptionalType dtype) {
    if constexpr (kKind == SumKind::nansum) {
      // The record has to mark the NaNs of what is summed, so any real conversion comes first.
      const at::ScalarType type = dtype.value_or(x.scalar_type());
      if (!is_blas_type(x.scalar_type()) || !is_blas_type(type)) return stock(x, dim, keepdim, dtype);
      return record_selective(Selective::nansum, type == at::toOpMathType(x.scalar_type()) ? x : x.to(type), dim,
                              keepdim, dtype);
    } else {
      return call_with_autograd<Sum>(x, dim, keepdim, dtype);
    }
  }

  static Tensor mapped(const Tensor& x, at::IntArrayRef dim, bool keepdim, OptionalType dtype) {
    return reduce_mapped<Sum>(x, dim, keepdim, dtype);
  }

  static Tensor tangent(const Tangents& d, const Tensor& out, const Tensor& /*x*/, at::IntArrayRef dim, bool keepdim,
                        OptionalType dtype) {
    return is_blas_type(out.scalar_type()) ? call<Sum>(d[0], dim, keepdim, dtype) : Tensor();
  }

  static Tensor transformed(const Tensor& x, at::IntArrayRef dim, bool keepdim, OptionalType dtype) {
    if (kKind != SumKind::nansum) return call_differentiated<Sum>(x, dim, keepdim, dtype);
    const Tensor terms = x.to(dtype.value_or(x.scalar_type()));
    return torchops::sum(at::where(terms.isnan(), 0, terms), dim, keepdim);
  }

  static Verdict verdict(CallSite& site, const Tensor& x, at::IntArrayRef dim, bool /*keepdim*/, OptionalType dtype) {
    if (kKind == SumKind::nansum && x.is_complex()) return kUnsupportedType;
    const bool selects = kKind == SumKind::nansum && site.differentiates(x);
    return reduction_verdict(site, x, dim, dtype, stock_slowdown(site, x), selects ? kSelectingPasses : 0,
                             selects ? kOnePassGradient : "it is large");
  }
  static auto of_all(const Tensor& x, OptionalType dtype) { return std::tuple(x, at::IntArrayRef(), false, dtype); }
  static auto of_axes(const Tensor& x, const at::OptionalIntArrayRef& dim, bool keepdim, OptionalType dtype) {
    return std::tuple(x, dim.value_or(at::IntArrayRef()), keepdim, dtype);
  }
  static std::vector<Rule> replaces() {
    if (kKind == SumKind::nansum) return {rule<Sum, of_axes>(name, name, Keys::both)};
    return {rule<Sum, of_all>(name, name, Keys::autograd),
            rule<Sum, of_axes>(name, kKind == SumKind::sum ? "sum.dim_IntList" : "mean.dim", Keys::both)};
  }
};

// On a GPU, torch's autocast gives `sum` an fp32 result unless a dtype is named. It leaves the others alone.
Tensor autocast_sum(const Tensor& x, at::IntArrayRef dim, bool keepdim, OptionalType dtype) {
  const c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::AutocastCUDA);
  if (!dtype && at::autocast::is_eligible(x, at::kCUDA)) dtype = at::kFloat;
  return call<Sum<SumKind::sum>>(x, dim, keepdim, dtype);
}

struct NansumGrad : Operator {
  static constexpr const char* name = "nansum_grad";
  static constexpr const char* schema = "(Tensor x, Tensor out_grad, int[1] dim=[], bool keepdim=False) -> Tensor";
  static constexpr Autograd autograd = Autograd::composite;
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
  run_sum({.dims = dims, .layout = layout, .x = direct ? x : x.to(type), .out = out, .record = record}, kind);
  return out;
}

Tensor sum(const Tensor& x, at::IntArrayRef dim, bool keepdim) {
  return call<Sum<SumKind::sum>>(x, dim, keepdim, OptionalType(x.scalar_type()));
}

TORCH_LIBRARY_FRAGMENT(torchops, library) {
  define<Sum<SumKind::sum>, Sum<SumKind::mean>, Sum<SumKind::nansum>>(library);
  define<BroadcastGrad<SumKind::sum>, BroadcastGrad<SumKind::mean>, NansumGrad>(library);
  library.impl("sum", torch::dispatch(c10::DispatchKey::AutocastCUDA, &autocast_sum));
}

}  // namespace torchops
