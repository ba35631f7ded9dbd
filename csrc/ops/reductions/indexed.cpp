// max and min along an axis, with their indices, and their public gradients.
#include <ATen/ops/arange.h>

#include "ops/reductions/records.h"

namespace torchops {
namespace {

using Pair = std::tuple<Tensor, Tensor>;

// The kernels keep a position in 32 bits.
bool suits_kernels(at::ScalarType type, const Dims& dims) {
  return is_real_floating(type) && !dims.input_sizes().empty() &&
         !TORCH_STATICALLY_KNOWN_TRUE(dims.length().sym_ge(UINT32_MAX));
}

// Zeros, with the incoming gradient at each index. It is contiguous, as torch's is.
template <int kSign>
struct IndexedGrad {
  static constexpr const char* name = kSign > 0 ? "max_with_indices_grad" : "min_with_indices_grad";

  static Dims checked(const Tensor& g, const Tensor& indices, Sizes sizes, int64_t dim, bool keepdim) {
    for (const auto& size : sizes) {
      TORCH_SYM_CHECK(size.sym_ge(0), "torchops.", name, ": input_sizes ", sizes, " has a negative size");
    }
    Dims dims(name, dim, sizes, keepdim);
    dims.check_not_empty(name, /*all_axes=*/false);
    dims.check_result(name, "out_grad", g);
    dims.check_result(name, "indices", indices);
    TORCH_CHECK(indices.scalar_type() == at::kLong && indices.device() == g.device(), "torchops.", name,
                ": indices must be int64 on ", g.device(), ", but they are ", indices.scalar_type(), " on ",
                indices.device());
    return dims;
  }

  static Tensor kernel(const Tensor& g, const Tensor& indices, Sizes sizes, int64_t dim, bool keepdim) {
    const Dims dims = checked(g, indices, sizes, dim, keepdim);
    if (!suits_kernels(g.scalar_type(), dims)) return stock(g, indices, sizes, dim, keepdim);
    Tensor dx = at::empty_symint(sizes, g.options());
    run_backward({dims, dx.sym_strides(), {}, {}, indices.contiguous(), g, dx}, Selection::first);
    return dx;
  }

  static Tensor stock(const Tensor& g, const Tensor& indices, Sizes sizes, int64_t dim, bool keepdim) {
    const Dims dims = checked(g, indices, sizes, dim, keepdim);
    // An index that is out of range selects nothing, where `scatter` would end the CUDA context.
    SizeVector along(sizes.size(), 1);
    if (!sizes.empty()) along[dims.list()[0]] = dims.length();
    const Tensor places = at::arange(at::Scalar(dims.length()), at::TensorOptions(at::kLong).device(g.device()));
    return at::where(places.view_symint(along).eq(dims.unsqueeze(indices)), dims.unsqueeze(g), g.new_zeros({}))
        .contiguous();
  }

  static constexpr auto record = stock;
};

template <int kSign>
struct Indexed {
  static constexpr const char* name = kSign > 0 ? "max_with_indices" : "min_with_indices";

  static Pair kernel(const Tensor& x, int64_t dim, bool keepdim) {
    const Dims dims(name, dim, x.sym_sizes(), keepdim);
    dims.check_not_empty(name, /*all_axes=*/false);
    if (!suits_kernels(x.scalar_type(), dims)) return stock(x, dim, keepdim);
    const Tensor values = at::empty_symint(dims.result_sizes(), x.options());
    const Tensor indices = at::empty_symint(dims.result_sizes(), x.options().dtype(at::kLong));
    run_extremum({dims, dense_strides(x), x, values, indices, {}, {}}, kSign, Selection::first);
    return {values, indices};
  }

  static Pair stock(const Tensor& x, int64_t dim, bool keepdim) {
    return kSign > 0 ? at::max(x, dim, keepdim) : at::min(x, dim, keepdim);
  }

  struct Function : torch::autograd::Function<Function> {
    static variable_list forward(AutogradContext* ctx, const Tensor& x, int64_t dim, bool keepdim) {
      const auto [values, indices] = call_below_autograd<Indexed>(x, dim, keepdim);
      ctx->set_materialize_grads(false);
      ctx->mark_non_differentiable({indices});
      ctx->save_for_backward({indices});
      ctx->saved_data["sizes"] = x.sym_sizes();
      ctx->saved_data["dim"] = dim;
      ctx->saved_data["keepdim"] = keepdim;
      return {values, indices};
    }

    static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
      if (!grads[0].defined()) return variable_list(3);
      auto& data = ctx->saved_data;
      return {call<IndexedGrad<kSign>>(strided_gradient(grads[0]), saved_tensors(ctx)[0],
                                       Sizes(data["sizes"].toSymIntVector()), data["dim"].toInt(),
                                       data["keepdim"].toBool()),
              Tensor(), Tensor()};
    }
  };

  static Pair record(const Tensor& x, int64_t dim, bool keepdim) {
    const variable_list results = Function::apply(x, dim, keepdim);
    return {results[0], results[1]};
  }
};

template <int... kSigns>
void define_indexed(torch::Library& library) {
  (define<Indexed<kSigns>>(library, "(Tensor x, int dim, bool keepdim=False) -> (Tensor values, Tensor indices)"), ...);
  (define<IndexedGrad<kSigns>>(
       library, "(Tensor out_grad, Tensor indices, SymInt[] input_sizes, int dim, bool keepdim=False) -> Tensor"),
   ...);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchops, library) { define_indexed<1, -1>(library); }

}  // namespace torchops
