// logsumexp and its public gradient.
#include <ATen/OpMathType.h>
#include <ATen/autocast_mode.h>

#include "ops/reductions/records.h"

namespace torchops {
namespace {

at::ScalarType wide_type(const Tensor& x) { return at::toOpMathType(x.scalar_type()); }

// out_grad * exp(x - out).
struct LogSumExpGrad {
  static constexpr const char* name = "logsumexp_grad";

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
    run_scaled_softmax({dims, dx.sym_strides(), x, out.to(wide_type(x)).contiguous(), {}, g.to(wide_type(x)), dx});
    return dx;
  }

  static Tensor stock(const Tensor& x, const Tensor& out, const Tensor& g, at::IntArrayRef dim, bool keepdim) {
    const Dims dims = checked(x, out, g, dim, keepdim);
    const Tensor shares = x.to(wide_type(x)).sub(dims.unsqueeze(out)).exp().conj();
    const Tensor dx = shares.mul(dims.unsqueeze(g)).to(x.scalar_type());
    return is_transformed(x, out, g) ? dx : with_strides(dx, dense_strides(x));
  }

  static constexpr auto record = stock;
};

// With kWide, a half type's result is left in fp32. The gradient needs that one: rounding it to bf16 would scale the
// whole row by several percent.
template <bool kWide>
struct LogSumExp {
  static constexpr const char* name = kWide ? "_logsumexp" : "logsumexp";

  static Tensor kernel(const Tensor& x, at::IntArrayRef dim, bool keepdim) {
    const Dims dims(name, dim, x.sym_sizes(), keepdim);
    if (!is_real_floating(x.scalar_type()) || TORCH_GUARD_OR_FALSE(x.sym_numel().sym_eq(0)))
      return stock(x, dim, keepdim);
    Tensor out = at::empty_symint(dims.result_sizes(), x.options().dtype(kWide ? wide_type(x) : x.scalar_type()));
    run_logsumexp({dims, dense_strides(x), x, out, {}, {}, {}});
    return out;
  }

  static Tensor stock(const Tensor& x, at::IntArrayRef dim, bool keepdim) {
    const auto all = dim.empty() ? at::IntArrayRef(Dims(name, dim, x.sym_sizes(), keepdim).list()).vec() : dim.vec();
    return at::logsumexp(kWide ? x.to(wide_type(x)) : x, all, keepdim);
  }

  struct Function : torch::autograd::Function<Function> {
    static Tensor forward(AutogradContext* ctx, const Tensor& x, at::IntArrayRef dim, bool keepdim) {
      Tensor out = call_below_autograd<LogSumExp>(x, dim, keepdim);
      ctx->set_materialize_grads(false);
      ctx->save_for_backward({x, out});
      ctx->saved_data["dim"] = dim;
      ctx->saved_data["keepdim"] = keepdim;
      return out;
    }

    static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
      if (!grads[0].defined()) return variable_list(3);
      const variable_list saved = saved_tensors(ctx);
      const at::DimVector dim = ctx->saved_data["dim"].toDimVector();
      return {call<LogSumExpGrad>(saved[0], saved[1], strided_gradient(grads[0]), at::IntArrayRef(dim),
                                  ctx->saved_data["keepdim"].toBool()),
              Tensor(), Tensor()};
    }
  };

  static Tensor record(const Tensor& x, at::IntArrayRef dim, bool keepdim) {
    if (kWide || wide_type(x) == x.scalar_type()) return Function::apply(x, dim, keepdim);
    return call<LogSumExp<true>>(x, dim, keepdim).to(x.scalar_type());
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
  constexpr const char* kForward = "(Tensor x, int[1] dim, bool keepdim=False) -> Tensor";
  define<LogSumExp<false>>(library, kForward);
  define<LogSumExp<true>>(library, kForward);
  library.impl("logsumexp", torch::dispatch(c10::DispatchKey::AutocastCUDA, TORCH_FN(autocast_logsumexp)));
  define<LogSumExpGrad>(library, "(Tensor x, Tensor out, Tensor out_grad, int[1] dim, bool keepdim=False) -> Tensor");
}

}  // namespace torchops
