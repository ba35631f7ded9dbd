// logsumexp and its public gradient.
#include <ATen/OpMathType.h>
#include <ATen/autocast_mode.h>

#include "ops/reductions/records.h"

namespace torchops {
namespace {

at::ScalarType wide_type(const Tensor& x) { return at::toOpMathType(x.scalar_type()); }

// out_grad * exp(x - out).
struct LogSumExpGrad : Operator {
  static constexpr const char* name = "logsumexp_grad";
  static constexpr const char* schema =
      "(Tensor x, Tensor out, Tensor out_grad, int[1] dim, bool keepdim=False) -> Tensor";

  static Dims checked(const Tensor& x, const Tensor& out, const Tensor& g, at::IntArrayRef dim, bool keepdim) {
    Dims dims(name, dim, x.sym_sizes(), keepdim);
    TORCH_CHECK(is_blas_type(x.scalar_type()), "torchops.", name, ": x must be floating, not ", x.scalar_type());
    for (const auto& [label, t] : {std::pair("out", out), std::pair("out_grad", g)}) {
      dims.check_result(name, label, t);
      if (t.scalar_type() != wide_type(x) || t.device() != x.device()) check_alike(name, label, t, "x", x);
    }
    return dims;
  }

  static Tensor kernel(const Tensor& x, const Tensor& out, const Tensor& g, at::IntArrayRef dim, bool keepdim) {
    if (x.is_complex()) return stock(x, out, g, dim, keepdim);
    const Dims dims = checked(x, out, g, dim, keepdim);
    Tensor dx = at::empty_strided_symint(x.sym_sizes(), dense_strides(x), x.options());
    run_scaled_softmax({.dims = dims,
                        .layout = dx.sym_strides(),
                        .x = x,
                        .out = out.to(wide_type(x)).contiguous(),
                        .grad = g.to(wide_type(x)),
                        .dx = dx});
    return dx;
  }

  static Tensor stock(const Tensor& x, const Tensor& out, const Tensor& g, at::IntArrayRef dim, bool keepdim) {
    const Dims dims = checked(x, out, g, dim, keepdim);
    const Tensor shares = x.to(wide_type(x)).sub(dims.unsqueeze(out)).exp().conj();
    const Tensor dx = shares.mul(dims.unsqueeze(g)).to(x.scalar_type());
    return is_transformed(x, out, g) ? dx : with_strides(dx, dense_strides(x));
  }
};

// With kWide, a half type's result is left in fp32. The gradient needs that one: rounding it to bf16 would scale the
// whole row by several percent.
template <bool kWide>
struct LogSumExp : Operator {
  static constexpr const char* name = kWide ? "_logsumexp" : "logsumexp";
  static constexpr const char* schema = "(Tensor x, int[1] dim, bool keepdim=False) -> Tensor";

  static Tensor kernel(const Tensor& x, at::IntArrayRef dim, bool keepdim) {
    const Dims dims(name, dim, x.sym_sizes(), keepdim);
    if (!is_real_floating(x.scalar_type()) || TORCH_GUARD_OR_FALSE(x.sym_numel().sym_eq(0)))
      return stock(x, dim, keepdim);
    Tensor out = at::empty_symint(dims.result_sizes(), x.options().dtype(kWide ? wide_type(x) : x.scalar_type()));
    run_logsumexp({.dims = dims, .layout = dense_strides(x), .x = x, .out = out});
    return out;
  }

  static Tensor stock(const Tensor& x, at::IntArrayRef dim, bool keepdim) {
    const auto all = dim.empty() ? at::IntArrayRef(Dims(name, dim, x.sym_sizes(), keepdim).list()).vec() : dim.vec();
    return at::logsumexp(kWide ? x.to(wide_type(x)) : x, all, keepdim);
  }

  static auto saved(const Tensor& out, const Tensor& x, at::IntArrayRef dim, bool keepdim) {
    return std::tuple(x, out, dim.vec(), keepdim);
  }

  static Tensor backward(const Backprop& back, const Tensor& x, const Tensor& out, const std::vector<int64_t>& dim,
                         bool keepdim) {
    return call<LogSumExpGrad>(x, out, back[0], at::IntArrayRef(dim), keepdim);
  }

  static Tensor record(const Tensor& x, at::IntArrayRef dim, bool keepdim) {
    if (kWide || wide_type(x) == x.scalar_type()) return call_with_autograd<LogSumExp>(x, dim, keepdim);
    return call<LogSumExp<true>>(x, dim, keepdim).to(x.scalar_type());
  }

  static Tensor mapped(const Tensor& x, at::IntArrayRef dim, bool keepdim) {
    return reduce_mapped<LogSumExp>(x, dim, keepdim);
  }

  static Tensor tangent(const Tangents& d, const Tensor& out, const Tensor& x, at::IntArrayRef dim, bool keepdim) {
    const Tensor shares = x.to(wide_type(x)).sub(Dims(name, dim, x.sym_sizes(), keepdim).unsqueeze(out)).exp();
    // The result is rounded, so far from zero the shares do not add up to 1.
    return torchops::sum(shares / torchops::sum(shares, dim, /*keepdim=*/true) * d[0], dim, keepdim);
  }

  static Tensor transformed(const Tensor& x, at::IntArrayRef dim, bool keepdim) {
    const Tensor wide = call_differentiated<LogSumExp<true>>(x, dim, keepdim);
    return kWide ? wide : wide.to(x.scalar_type());
  }

  // Besides the sum, torch takes a maximum, subtracts it and exponentiates. On the CPU we do as it does.
  static Verdict verdict(CallSite& site, const Tensor& x, at::IntArrayRef dim, bool /*keepdim*/) {
    if (x.is_complex() || dim.empty()) return x.is_complex() ? kUnsupportedType : kInvalid;
    return reduction_verdict(site, x, dim, {}, 1, site.target(x).cuda ? 3 : 0, "it takes one pass");
  }
  static std::vector<Rule> replaces() {
    if (kWide) return {};
    return {rule<LogSumExp>(name, name, Keys::autograd)};
  }
};

// On a GPU, torch's autocast converts the input to fp32.
Tensor autocast_logsumexp(const Tensor& x, at::IntArrayRef dim, bool keepdim) {
  const c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::AutocastCUDA);
  return at::autocast::is_eligible(x, at::kCUDA) ? call<LogSumExp<true>>(x, dim, keepdim)
                                                 : call<LogSumExp<false>>(x, dim, keepdim);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchops, library) {
  define<LogSumExp<false>, LogSumExp<true>, LogSumExpGrad>(library);
  library.impl("logsumexp", torch::dispatch(c10::DispatchKey::AutocastCUDA, &autocast_logsumexp));
}

}  // namespace torchops
