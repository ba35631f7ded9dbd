#include "ops/einsum/contraction.h"

#include <ATen/ops/empty_strided.h>

#include "ops/support/autocast.h"
#include "ops/support/planning.h"

namespace torchops {
namespace {

struct Contraction {
  static constexpr const char* name = "_contract";

  static void check(const Tensor& x, const Tensor& y, Sizes sizes, Sizes strides) {
    check_alike(name, "x", x, "y", y);
    check_dense(name, "strides", sizes, strides);
    const auto both = broadcast_sizes(x.sym_sizes(), y.sym_sizes());
    TORCH_CHECK(both && x.dim() == y.dim() && sizes.size() == both->size() && broadcast_sizes(*both, sizes),
                "torchops.", name, ": x ", x.sym_sizes(), " and y ", y.sym_sizes(), " cannot be contracted to ", sizes);
    TORCH_CHECK(is_blas_type(x.scalar_type()), "torchops.", name, " takes floating types, not ", x.scalar_type());
  }

  static Tensor named(const Tensor& x, const Tensor& y, Sizes sizes, Sizes strides, bool exact,
                      const strided::gemm::Names& names) {
    check(x, y, sizes, strides);
    Tensor out = at::empty_strided_symint(sizes, strides, x.options());
    contract(Multiplication{unsorted(x, names[0]), unsorted(y, names[1]), unsorted(out, names[2]), {}, exact});
    return out;
  }

  static Tensor kernel(const Tensor& x, const Tensor& y, Sizes sizes, Sizes strides, bool exact) {
    return named(x, y, sizes, strides, exact, {"x", "y", "out"});
  }

  static Tensor stock(const Tensor& x, const Tensor& y, Sizes sizes, Sizes strides, bool /*exact*/) {
    check(x, y, sizes, strides);
    const Tensor product = x.mul(y);
    return product.expand_symint(broadcast_sizes(product.sym_sizes(), sizes).value_or(SizeVector()))
        .sum_to_size_symint(sizes);
  }

  static Tensor record(const Tensor& x, const Tensor& y, Sizes sizes, Sizes strides, bool exact) {
    return record_contraction(x, y, {blueprint_of(x), blueprint_of(y), {sizes.vec(), strides.vec()}}, exact);
  }
};

// Both gradients at once, so that one packed copy of the incoming gradient can serve them. It is not differentiable.
struct BothGradients {
  static constexpr const char* name = "_contract_grad";

  static std::tuple<Tensor, Tensor> kernel(const Tensor& x, const Tensor& y, const Tensor& g, Sizes dx_strides,
                                           Sizes dy_strides, bool exact) {
    Contraction::check(g, y, x.sym_sizes(), dx_strides);
    Contraction::check(x, g, y.sym_sizes(), dy_strides);
    // A compiled graph calls this directly, and the products write through views that autograd must not see.
    const at::AutoDispatchBelowADInplaceOrView guard;
    const Tensor dx = at::empty_strided_symint(x.sym_sizes(), dx_strides, g.options());
    const Tensor dy = at::empty_strided_symint(y.sym_sizes(), dy_strides, g.options());
    const Matrices grad = unsorted(g, "out_grad");
    contract({Multiplication{grad, unsorted(y, "y").adjoint(), unsorted(dx, "dx"), {}, exact},
              Multiplication{unsorted(x, "x").adjoint(), grad, unsorted(dy, "dy"), {}, exact}});
    return {dx, dy};
  }
};

struct ContractionFunction : torch::autograd::Function<ContractionFunction> {
  static Tensor forward(AutogradContext* ctx, const Tensor& x, const Tensor& y, const std::array<Blueprint, 3>& layouts,
                        bool exact) {
    const auto& [dx, dy, result] = layouts;
    Tensor out = call_below_autograd<Contraction>(x, y, Sizes(result.sizes), Sizes(result.strides), exact);
    ctx->set_materialize_grads(false);
    ctx->save_for_backward({y.requires_grad() ? x : Tensor(), x.requires_grad() ? y : Tensor()});
    dx.save(ctx, "x");
    dy.save(ctx, "y");
    ctx->saved_data["exact"] = exact;
    return out;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    if (!grads[0].defined()) return variable_list(4);
    const variable_list operands = saved_operands(ctx);
    const bool exact = ctx->saved_data["exact"].toBool();
    const Tensor g = strided_gradient(grads[0]);
    const std::array layouts{Blueprint::load(ctx, "x"), Blueprint::load(ctx, "y")};
    for (const size_t own : {0, 1}) {
      if (ctx->needs_input_grad(own))
        check_sizes(Contraction::name, "a saved operand", operands[1 - own], "the forward's", layouts[1 - own].sizes);
    }
    const Tensor& x = operands[0];
    const Tensor& y = operands[1];
    if (ctx->needs_input_grad(0) && ctx->needs_input_grad(1) && !needs_graph(x, y, g) && !is_transformed(x, y, g) &&
        !any_tensor(is_foreign, x, y, g)) {
      const auto [dx, dy] =
          call_below_autograd<BothGradients>(x, y, g, Sizes(layouts[0].strides), Sizes(layouts[1].strides), exact);
      return {dx, dy, Tensor(), Tensor()};
    }
    const auto gradient = [&](size_t own, const char* result) -> Tensor {
      if (!ctx->needs_input_grad(own)) return {};
      const auto& [sizes, strides] = layouts[own];
      const Tensor factor = operands[1 - own].conj();
      if (explaining())
        return Contraction::named(g, factor, sizes, strides, exact, {"out_grad", own == 0 ? "y" : "x", result});
      return contraction(g, factor, sizes, strides, exact);
    };
    return {gradient(0, "dx"), gradient(1, "dy"), Tensor(), Tensor()};
  }
};

// On the CPU, torch's einsum is cast only where it reaches bmm.
Tensor autocast_contraction(const Tensor& x, const Tensor& y, Sizes sizes, Sizes strides, bool exact) {
  if (!exact) return Autocast<Contraction, at::kCPU>::kernel(x, y, sizes, strides, exact);
  const c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::AutocastCPU);
  return contraction(x, y, sizes, strides, exact);
}

}  // namespace

Tensor contraction(const Tensor& x, const Tensor& y, Sizes sizes, Sizes strides, bool exact) {
  return call<Contraction>(x, y, sizes, strides, exact);
}

Tensor record_contraction(const Tensor& x, const Tensor& y, const std::array<Blueprint, 3>& dx_dy_result, bool exact) {
  return ContractionFunction::apply(x, y, dx_dy_result, exact);
}

TORCH_LIBRARY_FRAGMENT(torchops, library) {
  define<Contraction>(library, "(Tensor x, Tensor y, SymInt[] sizes, SymInt[] strides, bool exact=False) -> Tensor");
  define_inner<BothGradients>(library,
                              "(Tensor x, Tensor y, Tensor out_grad, SymInt[] dx_strides, SymInt[] dy_strides, bool "
                              "exact) -> (Tensor, Tensor)");
  accept_lazy_views<Contraction, BothGradients>(library);
  library.impl(Contraction::name, torch::dispatch(c10::DispatchKey::AutocastCPU, TORCH_FN(autocast_contraction)));
}

}  // namespace torchops
