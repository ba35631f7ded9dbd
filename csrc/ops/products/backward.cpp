// The gradients that the products share, and their autograd Functions.
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/matmul.h>
#include <c10/util/strides.h>

#include "ops/products/product.h"
#include "ops/reductions/records.h"
#include "ops/support/planning.h"

namespace torchops {
namespace {

using Pair = std::tuple<Tensor, Tensor>;

// The checks of the gradient operators. They also cover what saved-tensor hooks hand back.
void check_gradient_arguments(const Form& form, const OptionalTensor& x, const OptionalTensor& y, const Tensor& g,
                              Sizes x_sizes, Sizes dx_strides, Sizes y_sizes, Sizes dy_strides) {
  check_dense(form.op, "dx_strides", x_sizes, dx_strides);
  check_dense(form.op, "dy_strides", y_sizes, dy_strides);
  check_sizes(form.op, "out_grad", g, "the result", product_sizes(form, x_sizes, y_sizes));
  for (const auto& [label, t, sizes] : {std::tuple("x", &x, x_sizes), std::tuple("y", &y, y_sizes)}) {
    if (!*t) continue;
    check_alike(form.op, label, **t, "out_grad", g);
    check_sizes(form.op, label, **t, "the forward's operand", sizes);
  }
  TORCH_CHECK(g.is_complex() || to_complex(form.alpha).imag() == 0, "torchops.", form.op, ": alpha must be real for ",
              g.scalar_type(), " operands");
}

// dx = alpha * g y^H if y is given, and dy = alpha * x^H g if x is given. Neither needs its own operand's values,
// which is why this takes sizes and strides where the public operators take tensors.
struct BothGradients {
  static constexpr const char* name = "_matmul_grad";

  static Pair kernel(const OptionalTensor& x, const OptionalTensor& y, const Tensor& g, Sizes x_sizes, Sizes dx_strides,
                     Sizes y_sizes, Sizes dy_strides, bool tx, bool ty, const at::Scalar& alpha) {
    if (!is_blas_type(g.scalar_type())) return stock(x, y, g, x_sizes, dx_strides, y_sizes, dy_strides, tx, ty, alpha);
    check_gradient_arguments({name, tx, ty, 1, alpha}, x, y, g, x_sizes, dx_strides, y_sizes, dy_strides);
    const Tensor dx = y ? at::empty_strided_symint(x_sizes, dx_strides, g.options()) : Tensor();
    const Tensor dy = x ? at::empty_strided_symint(y_sizes, dy_strides, g.options()) : Tensor();
    // An operand that is not given is never read, and its gradient has its shape.
    const Tensor& left = x ? *x : dx;
    const Tensor& right = y ? *y : dy;
    if (!x && !y) return {};
    const Backward t = backward_of(g, left, right, dx, dy, tx, ty);
    if (!x || !y || contract_fused(t, {}, to_complex(alpha)) == Written::nothing)
      contract(separately(t, to_complex(alpha)));
    return {dx, dy};
  }

  static Pair stock(const OptionalTensor& x, const OptionalTensor& y, const Tensor& g, Sizes x_sizes, Sizes dx_strides,
                    Sizes y_sizes, Sizes dy_strides, bool tx, bool ty, const at::Scalar& alpha) {
    check_gradient_arguments({name, tx, ty, 1, alpha}, x, y, g, x_sizes, dx_strides, y_sizes, dy_strides);
    const bool x_vector = x_sizes.size() == 1;
    const bool y_vector = y_sizes.size() == 1;
    Tensor grad = y_vector ? g.unsqueeze(-1) : g;
    if (x_vector) grad = grad.unsqueeze(-2);
    const auto finish = [&](const Tensor& full, Sizes sizes) {
      const Tensor sum = full.sum_to_size_symint(sizes).to(g.scalar_type());
      return to_complex(alpha) == 1.0 ? sum : sum.mul(alpha);
    };
    Tensor dx;
    Tensor dy;
    if (y) {
      const Tensor full = at::matmul(grad, (y_vector ? y->unsqueeze(-1) : transposed_if(ty, *y)).mH());
      dx = finish(transposed_if(tx && !x_vector, full), x_sizes);
    }
    if (x) {
      const Tensor full = at::matmul((x_vector ? x->unsqueeze(0) : transposed_if(tx, *x)).mH(), grad);
      dy = finish(transposed_if(ty || y_vector, full), y_sizes);
    }
    return {dx, dy};
  }

  static Pair record(const OptionalTensor& x, const OptionalTensor& y, const Tensor& g, Sizes x_sizes, Sizes dx_strides,
                     Sizes y_sizes, Sizes dy_strides, bool tx, bool ty, const at::Scalar& alpha);
};

// What both Functions keep besides tensors.
struct Saved {
  Blueprint x, y;
  bool tx, ty;
  at::Scalar alpha;

  void save(AutogradContext* ctx) const {
    // Zeros in place of a missing gradient would turn an infinite operand into NaN, and None into zeros.
    ctx->set_materialize_grads(false);
    x.save(ctx, "x");
    y.save(ctx, "y");
    ctx->saved_data["flags"] = (tx ? 1 : 0) | (ty ? 2 : 0);
    ctx->saved_data["alpha"] = alpha;
  }

  static Saved load(AutogradContext* ctx) {
    const int64_t flags = ctx->saved_data["flags"].toInt();
    return {Blueprint::load(ctx, "x"), Blueprint::load(ctx, "y"), (flags & 1) != 0, (flags & 2) != 0,
            ctx->saved_data["alpha"].toScalar()};
  }

  static Saved of(const Form& form, const Tensor& x, const Tensor& y) {
    Saved saved{blueprint_of(x), blueprint_of(y), form.transpose_x, form.transpose_y, form.alpha.conj()};
    if (!form.stands_in) return saved;
    // Torch's gradient of a batch of matrices is contiguous, and a program may count on that. Its gradient of one
    // matrix has the matrix's order, as ours has.
    const Lowering lowering = stock_lowering(left_of(x, "x", false), right_of(y, "y", form.transpose_y));
    for (auto [t, own] : {std::pair(&x, &saved.x), std::pair(&y, &saved.y)}) {
      const bool stored_by_columns =
          t->dim() == 2 && lowering != Lowering::batched && t->stride(0) == 1 && t->stride(1) == t->size(0);
      if (!stored_by_columns)
        own->strides = c10::fromIntArrayRefKnownNonNegative(c10::contiguous_strides(t->sizes())).vec();
    }
    return saved;
  }

  // dx if `right` is defined, and dy if `left` is.
  Pair gradients(const Tensor& left, const Tensor& right, const Tensor& g) const {
    if (!left.defined() && !right.defined()) return {};
    return call<BothGradients>(if_defined(left), if_defined(right), g, Sizes(x.sizes), Sizes(x.strides), Sizes(y.sizes),
                               Sizes(y.strides), tx, ty, alpha);
  }
};

Tensor only_if(bool wanted, const Tensor& t) { return wanted ? t : Tensor(); }

struct BothGradientsFunction : torch::autograd::Function<BothGradientsFunction> {
  // Returns dx and then dy, leaving out the one that is not computed.
  static variable_list forward(AutogradContext* ctx, const Tensor& g, const OptionalTensor& x, const OptionalTensor& y,
                               const Saved& saved) {
    saved.save(ctx);
    ctx->save_for_backward({g, x.value_or(Tensor()), y.value_or(Tensor())});
    const at::AutoDispatchBelowADInplaceOrView guard;
    const auto [dx, dy] = saved.gradients(x.value_or(Tensor()), y.value_or(Tensor()), g);
    return x && y ? variable_list{dx, dy} : variable_list{x ? dy : dx};
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const Saved saved = Saved::load(ctx);
    const variable_list tensors = saved_tensors(ctx);
    const Tensor& x = tensors[1];
    const Tensor& y = tensors[2];
    const bool wants_x = x.defined() && ctx->needs_input_grad(1);
    const bool wants_y = y.defined() && ctx->needs_input_grad(x.defined() ? 2 : 1);
    const auto [for_x, for_y] =
        saved.gradients(only_if(wants_y, grads.front()), only_if(wants_x, grads.back()), tensors[0]);
    Tensor for_g;
    const auto add = [&](const Tensor& left, const Tensor& right) {
      if (!left.defined() || !right.defined() || !ctx->needs_input_grad(0) || to_complex(saved.alpha) == 0.0) return;
      const Tensor term = matmul(left, right, saved.tx, saved.ty);
      for_g = for_g.defined() ? for_g.add(term) : term;
    };
    add(grads.front(), y);
    add(x, grads.back());
    if (for_g.defined() && to_complex(saved.alpha) != 1.0) for_g = for_g.mul(saved.alpha.conj());
    return {for_g, for_x, for_y, Tensor()};
  }
};

Pair BothGradients::record(const OptionalTensor& x, const OptionalTensor& y, const Tensor& g, Sizes x_sizes,
                           Sizes dx_strides, Sizes y_sizes, Sizes dy_strides, bool tx, bool ty,
                           const at::Scalar& alpha) {
  if (!x && !y) return {};
  const variable_list results = BothGradientsFunction::apply(
      g, x, y, Saved{{x_sizes.vec(), dx_strides.vec()}, {y_sizes.vec(), dy_strides.vec()}, tx, ty, alpha});
  return {only_if(y.has_value(), results.front()), only_if(x.has_value(), results.back())};
}

// May be `g` itself.
Tensor addend_gradient(const Tensor& g, const Blueprint& addend, const at::Scalar& beta) {
  if (to_complex(beta) == 0.0) return g.new_empty_strided_symint(addend.sizes, addend.strides).zero_();
  const int64_t leading = g.dim() - static_cast<int64_t>(addend.sizes.size());
  at::DimVector dims;
  for (int64_t d = 0; d < g.dim(); ++d) {
    if (d < leading || (is_one(addend.sizes[d - leading]) && !is_one(g.sym_size(d)))) dims.push_back(d);
  }
  Tensor sum = dims.empty() ? g : torchops::sum(g, dims).reshape_symint(addend.sizes);
  if (!dims.empty() && explaining() && g.numel() != 0) rename_last_report("dbias");
  if (to_complex(beta) != 1.0) sum = sum.mul(beta.conj());
  return with_strides(sum, addend.strides);
}

// dx, dy and the gradient of a bias that was added to every row. It is not differentiable. Where one pass does not give
// it, the bias's is our sum, because cuBLASLt's epilogue for it measured slower.
struct WithBiasGradient {
  static constexpr const char* name = "_affine_grad";

  static std::tuple<Tensor, Tensor, Tensor> kernel(const Tensor& x, const Tensor& y, const Tensor& g, Sizes dx_strides,
                                                   Sizes dy_strides, bool tx, bool ty, const at::Scalar& alpha) {
    check_gradient_arguments({name, tx, ty, 1, alpha}, x, y, g, x.sym_sizes(), dx_strides, y.sym_sizes(), dy_strides);
    TORCH_CHECK(is_real_floating(g.scalar_type()) && x.dim() >= 2 && y.dim() == 2, "torchops.", name, ": x ",
                x.sym_sizes(), " must be matrices and y ", y.sym_sizes(), " one matrix, of a real floating type, not ",
                g.scalar_type());
    // A compiled graph calls this directly, and the products write through views that autograd must not see.
    const at::AutoDispatchBelowADInplaceOrView guard;
    const Blueprint bias{{g.sym_size(-1)}, {1}};
    const Tensor dx = at::empty_strided_symint(x.sym_sizes(), dx_strides, g.options());
    const Tensor dy = at::empty_strided_symint(y.sym_sizes(), dy_strides, g.options());
    const Tensor dbias = at::empty_symint(bias.sizes, g.options());
    const Backward t = backward_of(g, x, y, dx, dy, tx, ty);
    const Written written = contract_fused(t, dbias, to_complex(alpha));
    if (written == Written::nothing) contract(separately(t, to_complex(alpha)));
    return {dx, dy, written == Written::operands_and_bias ? dbias : addend_gradient(g, bias, 1)};
  }
};

// The gradients that are asked for: dx if `y` is defined, dy if `x` is, and the addend's if it is given.
std::array<Tensor, 3> all_gradients(const Saved& saved, const Tensor& x, const Tensor& y, const Tensor& g,
                                    const std::optional<Blueprint>& addend, const at::Scalar& beta) {
  // Only the half types have a kernel that sums the bias's gradient on its way.
  const bool one_pass = addend && x.defined() && y.defined() && (g.is_cuda() || explaining()) &&
                        at::isReducedFloatingType(g.scalar_type()) && is_blas_type(g.scalar_type()) && g.dim() >= 2 &&
                        y.dim() == 2 && addend->sizes.size() == 1 &&
                        TORCH_STATICALLY_KNOWN_TRUE(addend->sizes[0].sym_eq(g.sym_size(-1))) &&
                        to_complex(beta) == 1.0 && !needs_graph(x, y, g) && !is_transformed(x, y, g);
  if (one_pass) {
    const auto [dx, dy, dbias] = call_below_autograd<WithBiasGradient>(
        x, y, g, Sizes(saved.x.strides), Sizes(saved.y.strides), saved.tx, saved.ty, saved.alpha);
    return {dx, dy, dbias};
  }
  const auto [dx, dy] = saved.gradients(x, y, g);
  return {dx, dy, addend ? addend_gradient(g, *addend, beta) : Tensor()};
}

struct ProductFunction : torch::autograd::Function<ProductFunction> {
  static Tensor forward(AutogradContext* ctx, const Tensor& x, const Tensor& y, const OptionalTensor& addend,
                        const Form& form, c10::function_ref<Tensor()> compute) {
    Tensor out = compute();
    Saved::of(form, x, y).save(ctx);
    ctx->save_for_backward({only_if(x.requires_grad(), y), only_if(y.requires_grad(), x)});
    if (addend && addend->requires_grad()) {
      blueprint_of(*addend).save(ctx, "addend");
      ctx->saved_data["beta"] = form.beta;
    }
    return out;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    if (!grads[0].defined()) return variable_list(5);
    const variable_list tensors = saved_operands(ctx);
    const bool has_addend = ctx->saved_data.count("beta") != 0 && ctx->needs_input_grad(2);
    const auto [dx, dy, for_addend] = all_gradients(
        Saved::load(ctx), only_if(ctx->needs_input_grad(1), tensors[1]), only_if(ctx->needs_input_grad(0), tensors[0]),
        strided_gradient(grads[0]), has_addend ? std::optional(Blueprint::load(ctx, "addend")) : std::nullopt,
        has_addend ? ctx->saved_data["beta"].toScalar() : 0);
    return {dx, dy, for_addend, Tensor(), Tensor()};
  }
};

}  // namespace

variable_list saved_operands(AutogradContext* ctx) {
  try {
    return saved_tensors(ctx);
  } catch (c10::Error& error) {
    if (error.msg().find("inplace operation") == std::string::npos) throw;
    TORCH_RETHROW(error,
                  "\nThis product ran in torchops, by name or under torchops.override(), which keeps an operand where "
                  "torch may keep a copy. Write `h = h + f(h)` for `h += f(h)`, pass the product a clone, or run it "
                  "under `with torchops.override(only=()):`");
  }
}

Tensor record_product(const Form& form, const Tensor& x, const Tensor& y, const OptionalTensor& addend,
                      c10::function_ref<Tensor()> forward) {
  if (x.dim() == 0 || y.dim() == 0 || at::areAnyTensorSubclassLike({x, y}))
    return ProductFunction::apply(x, y, addend, form, forward);
  // Where torch saves a view of an operand, replacing the operand's `.data` does not reach the backward.
  const Matrices left = left_of(x, "x", form.transpose_x);
  const Matrices right = right_of(y, "y", form.transpose_y);
  const std::string_view op = form.op;
  const Lowering lowering = op == "bmm" || op == "baddbmm" ? Lowering::matrices : stock_lowering(left, right);
  const bool own_x =
      lowering == Lowering::matrices ? x.dim() >= y.dim() : lowering == Lowering::folds_right && x.dim() == 1;
  const bool own_y = lowering == Lowering::matrices || lowering == Lowering::folds_left;
  const auto kept = [](const Tensor& t, bool itself, const Tensor& other) {
    return itself || !other.requires_grad() ? t : t.alias();
  };
  return ProductFunction::apply(kept(x, own_x && !form.transpose_x, y), kept(y, own_y && !form.transpose_y, x), addend,
                                form, forward);
}

std::array<Tensor, 3> product_gradients(const Form& form, const Tensor& x, const Tensor& y,
                                        const OptionalTensor& addend, const Tensor& out_grad,
                                        std::array<bool, 3> mask) {
  const SizeVector sizes = product_sizes(form, x, y, addend);
  check_alike(form.op, "out_grad", out_grad, "x", x);
  check_sizes(form.op, "out_grad", out_grad, "the result", sizes);
  const auto [dx, dy, for_addend] =
      all_gradients(Saved::of(form, x, y), only_if(mask[1], x), only_if(mask[0], y), out_grad,
                    addend && mask[2] ? std::optional(blueprint_of(*addend)) : std::nullopt, form.beta);
  return {dx, dy, for_addend.is_same(out_grad) ? for_addend.clone() : for_addend};
}

TORCH_LIBRARY_FRAGMENT(torchops, library) {
  define<BothGradients>(
      library,
      "(Tensor? x, Tensor? y, Tensor out_grad, SymInt[] x_sizes, SymInt[] dx_strides, SymInt[] y_sizes, "
      "SymInt[] dy_strides, bool transpose_x, bool transpose_y, Scalar alpha) -> (Tensor, Tensor)");
  define_inner<WithBiasGradient>(
      library,
      "(Tensor x, Tensor y, Tensor out_grad, SymInt[] dx_strides, SymInt[] dy_strides, bool transpose_x, "
      "bool transpose_y, Scalar alpha) -> (Tensor, Tensor, Tensor)");
  accept_lazy_views<BothGradients, WithBiasGradient>(library);
}

}  // namespace torchops
