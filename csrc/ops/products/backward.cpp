// The gradients that the products share, and their autograd Functions.
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/empty_strided.h>
#include <c10/util/strides.h>

#include "ops/products/transformed.h"
#include "ops/reductions/records.h"

namespace torchops {
namespace {

// The checks of the gradient operators. They also cover what saved-tensor hooks hand back.
void check_gradient_arguments(const ProductOptions& options, const OptionalTensor& x, const OptionalTensor& y,
                              const Tensor& g, Sizes x_sizes, Sizes dx_strides, Sizes y_sizes, Sizes dy_strides) {
  check_dense(options.op, "dx_strides", x_sizes, dx_strides);
  check_dense(options.op, "dy_strides", y_sizes, dy_strides);
  check_sizes(options.op, "out_grad", g, "the result", product_sizes(options, x_sizes, y_sizes));
  for (const auto& [label, t, sizes] : {std::tuple("x", &x, x_sizes), std::tuple("y", &y, y_sizes)}) {
    if (!*t) continue;
    check_alike(options.op, label, **t, "out_grad", g);
    check_sizes(options.op, label, **t, "the forward's operand", sizes);
  }
  TORCH_CHECK(g.is_complex() || to_complex(options.alpha).imag() == 0, "torchops.", options.op,
              ": alpha must be real for ", g.scalar_type(), " operands");
}

// dx = alpha * g y^H if y is given, and dy = alpha * x^H g if x is given. Neither needs its own operand's values,
// which is why this takes sizes and strides where the public operators take tensors.
struct BothGradients : Operator {
  static constexpr const char* name = "_matmul_grad";
  static constexpr const char* schema =
      "(Tensor? x, Tensor? y, Tensor out_grad, SymInt[] x_sizes, SymInt[] dx_strides, SymInt[] y_sizes, "
      "SymInt[] dy_strides, bool transpose_x, bool transpose_y, Scalar alpha) -> (Tensor, Tensor)";
  static constexpr bool reads_lazy_views = true;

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
    const auto gradient = [&](const Tensor& left, const Tensor& right, bool transposed, Sizes sizes) {
      const Tensor sum =
          (transposed ? product_summed_to(right.mT(), left.mT(), sizes) : product_summed_to(left, right, sizes))
              .to(g.scalar_type());
      return to_complex(alpha) == 1.0 ? sum : sum.mul(alpha);
    };
    Tensor dx;
    Tensor dy;
    if (y) dx = gradient(grad, (y_vector ? y->unsqueeze(-1) : transposed_if(ty, *y)).mH(), tx && !x_vector, x_sizes);
    if (x) dy = gradient((x_vector ? x->unsqueeze(0) : transposed_if(tx, *x)).mH(), grad, ty || y_vector, y_sizes);
    return {dx, dy};
  }

  static Pair record(const OptionalTensor& x, const OptionalTensor& y, const Tensor& g, Sizes x_sizes, Sizes dx_strides,
                     Sizes y_sizes, Sizes dy_strides, bool tx, bool ty, const at::Scalar& alpha);
};

// What the gradients need besides tensors.
struct GradientSpec {
  Geometry x, y;
  bool tx, ty;
  at::Scalar alpha;

  static GradientSpec of(const ProductOptions& options, const Tensor& x, const Tensor& y) {
    GradientSpec factors{geometry_of(x), geometry_of(y), options.transpose_x, options.transpose_y,
                         options.alpha.conj()};
    if (!options.stands_in) return factors;
    // Torch's gradient of a batch of matrices is contiguous, and a program may count on that. Its gradient of one
    // matrix has the matrix's order, as ours has.
    const Lowering lowering = stock_lowering(left_of(x, "x", false), right_of(y, "y", options.transpose_y));
    for (auto [t, own] : {std::pair(&x, &factors.x), std::pair(&y, &factors.y)}) {
      const bool stored_by_columns =
          t->dim() == 2 && lowering != Lowering::batched && t->stride(0) == 1 && t->stride(1) == t->size(0);
      if (!stored_by_columns)
        own->strides = c10::fromIntArrayRefKnownNonNegative(c10::contiguous_strides(t->sizes())).vec();
    }
    return factors;
  }

  auto fields() const { return std::tuple(x, y, tx, ty, alpha); }

  // dx if `right` is defined, and dy if `left` is.
  Pair gradients(const Tensor& left, const Tensor& right, const Tensor& g) const {
    if (!left.defined() && !right.defined()) return {};
    return call<BothGradients>(if_defined(left), if_defined(right), g, Sizes(x.sizes), Sizes(x.strides), Sizes(y.sizes),
                               Sizes(y.strides), tx, ty, alpha);
  }
};

struct SecondDerivative {
  // Returns dx and then dy, leaving out the one that is not computed.
  static variable_list forward(const Tensor& g, const OptionalTensor& x, const OptionalTensor& y,
                               const GradientSpec& f) {
    const at::AutoDispatchBelowADInplaceOrView guard;
    const auto [dx, dy] = f.gradients(x.value_or(Tensor()), y.value_or(Tensor()), g);
    return x && y ? variable_list{dx, dy} : variable_list{x ? dy : dx};
  }

  static auto saved(const variable_list& /*results*/, const Tensor& g, const OptionalTensor& x, const OptionalTensor& y,
                    const GradientSpec& f) {
    return std::tuple_cat(std::tuple(g, x.value_or(Tensor()), y.value_or(Tensor())), f.fields());
  }

  static Triple backward(const Backprop& back, const Tensor& g, const Tensor& x, const Tensor& y, const Geometry& of_x,
                         const Geometry& of_y, bool tx, bool ty, const at::Scalar& alpha) {
    const Tensor& for_dx = back.gradients.front();
    const Tensor& for_dy = back.gradients.back();
    const bool wants_x = x.defined() && back.wants(1);
    const bool wants_y = y.defined() && back.wants(x.defined() ? 2 : 1);
    const auto [for_x, for_y] =
        GradientSpec{of_x, of_y, tx, ty, alpha}.gradients(only_if(wants_y, for_dx), only_if(wants_x, for_dy), g);
    Tensor for_g;
    const auto add = [&](const Tensor& left, const Tensor& right) {
      if (!left.defined() || !right.defined() || !back.wants(0) || to_complex(alpha) == 0.0) return;
      const Tensor term = matmul(left, right, tx, ty);
      for_g = for_g.defined() ? for_g.add(term) : term;
    };
    add(for_dx, y);
    add(x, for_dy);
    if (for_g.defined() && to_complex(alpha) != 1.0) for_g = for_g.mul(alpha.conj());
    return {for_g, for_x, for_y};
  }
};

Pair BothGradients::record(const OptionalTensor& x, const OptionalTensor& y, const Tensor& g, Sizes x_sizes,
                           Sizes dx_strides, Sizes y_sizes, Sizes dy_strides, bool tx, bool ty,
                           const at::Scalar& alpha) {
  if (!x && !y) return {};
  const variable_list results = call_with_autograd<SecondDerivative>(
      g, x, y, GradientSpec{{x_sizes.vec(), dx_strides.vec()}, {y_sizes.vec(), dy_strides.vec()}, tx, ty, alpha});
  return {only_if(y.has_value(), results.front()), only_if(x.has_value(), results.back())};
}

// May be `g` itself.
Tensor addend_gradient(const Tensor& g, const Geometry& addend, const at::Scalar& beta) {
  if (to_complex(beta) == 0.0) return g.new_empty_strided_symint(addend.sizes, addend.strides).zero_();
  const int64_t leading = g.dim() - static_cast<int64_t>(addend.sizes.size());
  at::DimVector dims;
  for (int64_t d = 0; d < g.dim(); ++d) {
    if (d < leading || (is_one(addend.sizes[d - leading]) && !is_one(g.sym_size(d)))) dims.push_back(d);
  }
  Tensor sum = g;
  if (!dims.empty()) sum = recorded_as("dbias", [&] { return torchops::sum(g, dims); }).reshape_symint(addend.sizes);
  if (to_complex(beta) != 1.0) sum = sum.mul(beta.conj());
  return with_strides(sum, addend.strides);
}

// Whether x and y are two batches of the same size, which has a bias for each item.
bool are_paired(const Tensor& x, const Tensor& y) {
  return x.dim() == 3 && y.dim() == 3 && TORCH_STATICALLY_KNOWN_TRUE(x.sym_size(0).sym_eq(y.sym_size(0)));
}

// A bias that is added to every row that one matrix of y gives.
Geometry row_bias(const Tensor& y, const Tensor& g) {
  const c10::SymInt n = g.sym_size(-1);
  return y.dim() == 2 ? Geometry{{n}, {1}} : Geometry{{g.sym_size(0), 1, n}, {n, n, 1}};
}

// dx, dy and the gradient of such a bias. It is not differentiable. Where no product's kernel gives
// it, the bias's is our sum, because cuBLASLt's epilogue for it measured slower.
struct WithBiasGradient : Operator {
  static constexpr const char* name = "_affine_grad";
  static constexpr const char* schema =
      "(Tensor x, Tensor y, Tensor out_grad, SymInt[] dx_strides, SymInt[] dy_strides, bool transpose_x, "
      "bool transpose_y, Scalar alpha) -> (Tensor, Tensor, Tensor)";
  static constexpr Autograd autograd = Autograd::none;
  static constexpr bool reads_lazy_views = true;

  static Triple kernel(const Tensor& x, const Tensor& y, const Tensor& g, Sizes dx_strides, Sizes dy_strides, bool tx,
                       bool ty, const at::Scalar& alpha) {
    check_gradient_arguments({name, tx, ty, 1, alpha}, x, y, g, x.sym_sizes(), dx_strides, y.sym_sizes(), dy_strides);
    TORCH_CHECK(is_real_floating(g.scalar_type()) && ((x.dim() >= 2 && y.dim() == 2) || are_paired(x, y)), "torchops.",
                name, ": x ", x.sym_sizes(), " must be matrices and y ", y.sym_sizes(),
                " one matrix or one for each, of a real floating type, not ", g.scalar_type());
    // A compiled graph calls this directly, and the products write through views that autograd must not see.
    const at::AutoDispatchBelowADInplaceOrView guard;
    const Geometry bias = row_bias(y, g);
    const Tensor dx = at::empty_strided_symint(x.sym_sizes(), dx_strides, g.options());
    const Tensor dy = at::empty_strided_symint(y.sym_sizes(), dy_strides, g.options());
    const Tensor dbias = at::empty_strided_symint(bias.sizes, bias.strides, g.options());
    const Backward t = backward_of(g, x, y, dx, dy, tx, ty);
    const Written written = contract_fused(t, dbias, to_complex(alpha));
    if (written == Written::nothing) contract(separately(t, to_complex(alpha)));
    return {dx, dy, written == Written::operands_and_bias ? dbias : addend_gradient(g, bias, 1)};
  }
};

// The gradients that are asked for: dx if `y` is defined, dy if `x` is, and the addend's if it is given.
std::array<Tensor, 3> all_gradients(const GradientSpec& f, const Tensor& x, const Tensor& y, const Tensor& g,
                                    const std::optional<Geometry>& addend, const at::Scalar& beta) {
  // Only the half types have a kernel that sums the bias's gradient on its way.
  const auto is_row = [&] {
    const auto equal = [](const c10::SymInt& a, const c10::SymInt& b) {
      return TORCH_STATICALLY_KNOWN_TRUE(a.sym_eq(b));
    };
    if (g.dim() < 2 || (y.dim() != 2 && !are_paired(x, y))) return false;
    const SizeVector sizes = row_bias(y, g).sizes;
    return std::equal(sizes.begin(), sizes.end(), addend->sizes.begin(), addend->sizes.end(), equal);
  };
  const bool together = addend && x.defined() && y.defined() && !g.is_cpu() &&
                        at::isReducedFloatingType(g.scalar_type()) && is_blas_type(g.scalar_type()) && is_row() &&
                        to_complex(beta) == 1.0 && !needs_graph(x, y, g) && !is_transformed(x, y, g);
  if (together) {
    const auto [dx, dy, dbias] =
        call_below_autograd<WithBiasGradient>(x, y, g, Sizes(f.x.strides), Sizes(f.y.strides), f.tx, f.ty, f.alpha);
    return {dx, dy, y.dim() == 2 ? dbias : with_strides(dbias, addend->strides)};
  }
  const auto [dx, dy] = f.gradients(x, y, g);
  return {dx, dy, addend ? addend_gradient(g, *addend, beta) : Tensor()};
}

struct ProductDerivative {
  using Compute = c10::function_ref<Tensor()>;

  static Tensor forward(const Tensor& /*x*/, const Tensor& /*y*/, const OptionalTensor& /*addend*/,
                        const ProductOptions& /*options*/, Compute compute) {
    return compute();
  }

  static auto saved(const Tensor& /*out*/, const Tensor& x, const Tensor& y, const OptionalTensor& addend,
                    const ProductOptions& options, Compute /*compute*/) {
    const bool adds = addend && addend->requires_grad();
    return std::tuple_cat(std::tuple(only_if(y.requires_grad(), x), only_if(x.requires_grad(), y), adds,
                                     adds ? geometry_of(*addend) : Geometry(), options.beta),
                          GradientSpec::of(options, x, y).fields());
  }

  static auto backward(const Backprop& back, const Tensor& x, const Tensor& y, bool adds, const Geometry& addend,
                       const at::Scalar& beta, const Geometry& of_x, const Geometry& of_y, bool tx, bool ty,
                       const at::Scalar& alpha) {
    return all_gradients({of_x, of_y, tx, ty, alpha}, only_if(back.wants(1), x), only_if(back.wants(0), y), back[0],
                         adds && back.wants(2) ? std::optional(addend) : std::nullopt, beta);
  }
};

}  // namespace

Tensor record_product(const ProductOptions& options, const Tensor& x, const Tensor& y, const OptionalTensor& addend,
                      c10::function_ref<Tensor()> forward) {
  if (x.dim() == 0 || y.dim() == 0 || at::areAnyTensorSubclassLike({x, y}))
    return call_with_autograd<ProductDerivative>(x, y, addend, options, forward);
  // Where torch saves a view of an operand, replacing the operand's `.data` does not reach the backward.
  const Matrices left = left_of(x, "x", options.transpose_x);
  const Matrices right = right_of(y, "y", options.transpose_y);
  const Lowering lowering = options.is_blas_call ? Lowering::matrices : stock_lowering(left, right);
  const bool own_x =
      lowering == Lowering::matrices ? x.dim() >= y.dim() : lowering == Lowering::folds_right && x.dim() == 1;
  const bool own_y = lowering == Lowering::matrices || (lowering == Lowering::folds_left && y.dim() <= 2);
  const auto kept = [](const Tensor& t, bool itself, const Tensor& other) {
    return itself || !other.requires_grad() ? t : t.alias();
  };
  return call_with_autograd<ProductDerivative>(kept(x, options.copied_x || (own_x && !options.transpose_x), y),
                                               kept(y, options.copied_y || (own_y && !options.transpose_y), x), addend,
                                               options, forward);
}

std::array<Tensor, 3> product_gradients(const ProductOptions& options, const Tensor& x, const Tensor& y,
                                        const OptionalTensor& addend, const Tensor& out_grad,
                                        std::array<bool, 3> mask) {
  const SizeVector sizes = product_sizes(options, x, y, addend);
  check_alike(options.op, "out_grad", out_grad, "x", x);
  check_sizes(options.op, "out_grad", out_grad, "the result", sizes);
  const auto [dx, dy, for_addend] =
      all_gradients(GradientSpec::of(options, x, y), only_if(mask[1], x), only_if(mask[0], y), out_grad,
                    addend && mask[2] ? std::optional(geometry_of(*addend)) : std::nullopt, options.beta);
  return {dx, dy, for_addend.is_same(out_grad) ? for_addend.clone() : for_addend};
}

TORCH_LIBRARY_FRAGMENT(torchops, library) { define<BothGradients, WithBiasGradient>(library); }

}  // namespace torchops
