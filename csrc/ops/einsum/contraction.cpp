#include "ops/einsum/contraction.h"

#include <ATen/ops/empty_strided.h>

namespace torchops {
namespace {

struct Contraction : Operator {
  static constexpr const char* name = "_contract";
  static constexpr const char* schema =
      "(Tensor x, Tensor y, SymInt[] sizes, SymInt[] strides, bool exact=False) -> Tensor";
  static constexpr bool reads_lazy_views = true;

  static void check_shapes(const Tensor& x, const Tensor& y, Sizes sizes, Sizes strides) {
    check_dense(name, "strides", sizes, strides);
    const auto both = broadcast_sizes(x.sym_sizes(), y.sym_sizes());
    TORCH_CHECK(both && x.dim() == y.dim() && sizes.size() == both->size() && broadcast_sizes(*both, sizes),
                "torchops.", name, ": x ", x.sym_sizes(), " and y ", y.sym_sizes(), " cannot be contracted to ", sizes);
  }

  static void check(const Tensor& x, const Tensor& y, Sizes sizes, Sizes strides) {
    check_alike(name, "x", x, "y", y);
    check_shapes(x, y, sizes, strides);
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
    return record_contraction(x, y, {geometry_of(x), geometry_of(y), {sizes.vec(), strides.vec()}}, exact);
  }

  static Tensor mapped(const Tensor& x, const Tensor& y, Sizes sizes, Sizes strides, bool exact) {
    check_shapes(x, y, sizes, strides);  // autocast is still to come
    SizeVector all_sizes{mapping_of(x, y).size()};
    SizeVector all_strides{1};
    for (size_t d = 0; d < sizes.size(); ++d) {
      all_sizes.push_back(sizes[d]), all_strides.push_back(strides[d]);
      all_strides[0] *= sizes[d].max(1);
    }
    return call_mapped<Contraction>({x.dim(), y.dim()}, x, y, Sizes(all_sizes), Sizes(all_strides), exact);
  }

  static Tensor transformed(const Tensor& x, const Tensor& y, Sizes sizes, Sizes strides, bool exact);
};

// Both gradients at once, so that one packed copy of the incoming gradient can serve them. It is not differentiable.
struct ContractionGrad : Operator {
  static constexpr const char* name = "_contract_grad";
  static constexpr const char* schema =
      "(Tensor x, Tensor y, Tensor out_grad, SymInt[] dx_strides, SymInt[] dy_strides, bool exact) -> (Tensor, Tensor)";
  static constexpr Autograd autograd = Autograd::none;
  static constexpr bool reads_lazy_views = true;

  static Pair kernel(const Tensor& x, const Tensor& y, const Tensor& g, Sizes dx_strides, Sizes dy_strides,
                     bool exact) {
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

struct ContractionDerivative {
  static Tensor forward(const Tensor& x, const Tensor& y, const std::array<Geometry, 3>& layouts, bool exact) {
    return call_below_autograd<Contraction>(x, y, Sizes(layouts[2].sizes), Sizes(layouts[2].strides), exact);
  }

  static auto saved(const Tensor& /*out*/, const Tensor& x, const Tensor& y, const std::array<Geometry, 3>& layouts,
                    bool exact) {
    return std::tuple(only_if(y.requires_grad(), x), only_if(x.requires_grad(), y), layouts[0], layouts[1], exact);
  }

  static Pair backward(const Backprop& back, const Tensor& x, const Tensor& y, const Geometry& dx, const Geometry& dy,
                       bool exact) {
    if (back.wants(0)) check_sizes(Contraction::name, "a saved operand", y, "the forward's", dy.sizes);
    if (back.wants(1)) check_sizes(Contraction::name, "a saved operand", x, "the forward's", dx.sizes);
    return contraction_gradients(only_if(back.wants(1), x), only_if(back.wants(0), y), back[0], dx, dy, exact);
  }
};

struct ContractionRules : ContractionDerivative {
  static auto saved(const Tensor& out, const Tensor& x, const Tensor& y, Sizes /*sizes*/, Sizes /*strides*/,
                    bool exact) {
    return ContractionDerivative::saved(out, x, y, {geometry_of(x), geometry_of(y)}, exact);
  }

  static Tensor tangent(const Tangents& d, const Tensor& /*out*/, const Tensor& x, const Tensor& y, Sizes sizes,
                        Sizes strides, bool exact) {
    const auto times = [&](const Tensor& other) {
      return [&](const Tensor& own) { return contraction(own, other, sizes, strides, exact); };
    };
    return plus(through(d[0], times(y)), through(d[1], times(x)));
  }
};

Tensor Contraction::transformed(const Tensor& x, const Tensor& y, Sizes sizes, Sizes strides, bool exact) {
  return call_differentiated<Contraction, ContractionRules>(x, y, sizes, strides, exact);
}

// On the CPU, torch's einsum is cast only where it reaches bmm.
Tensor autocast_contraction(const Tensor& x, const Tensor& y, Sizes sizes, Sizes strides, bool exact) {
  if (!exact) return wiring::Kernels<Contraction>::autocast<at::kCPU>(x, y, sizes, strides, exact);
  const c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::AutocastCPU);
  return contraction(x, y, sizes, strides, exact);
}

}  // namespace

Tensor contraction(const Tensor& x, const Tensor& y, Sizes sizes, Sizes strides, bool exact) {
  return call<Contraction>(x, y, sizes, strides, exact);
}

Tensor record_contraction(const Tensor& x, const Tensor& y, const std::array<Geometry, 3>& dx_dy_result, bool exact) {
  return call_with_autograd<ContractionDerivative>(x, y, dx_dy_result, exact);
}

Pair contraction_gradients(const Tensor& x, const Tensor& y, const Tensor& g, const Geometry& dx, const Geometry& dy,
                           bool exact) {
  if (x.defined() && y.defined() && !needs_graph(x, y, g) && !needs_stock(x, y, g))
    return call_below_autograd<ContractionGrad>(x, y, g, Sizes(dx.strides), Sizes(dy.strides), exact);
  const auto gradient = [&](const Tensor& other, const Geometry& own, const strided::gemm::Names& names) -> Tensor {
    if (!other.defined()) return {};
    // The dispatcher cannot pass on the names that `explain` shows.
    if (recording() != nullptr) return Contraction::named(g, other.conj(), own.sizes, own.strides, exact, names);
    return contraction(g, other.conj(), own.sizes, own.strides, exact);
  };
  return {gradient(y, dx, {"out_grad", "y", "dx"}), gradient(x, dy, {"out_grad", "x", "dy"})};
}

TORCH_LIBRARY_FRAGMENT(torchops, library) {
  define<Contraction, ContractionGrad>(library);
  library.impl(Contraction::name, torch::dispatch(c10::DispatchKey::AutocastCPU, &autocast_contraction));
}

}  // namespace torchops
