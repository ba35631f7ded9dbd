// max and min along an axis, with their indices, and their public gradients.
#include <ATen/TensorSubclassLikeUtils.h>

#include "ops/reductions/records.h"

namespace torchops {
namespace {

// The kernels keep a position in 32 bits.
bool has_short_positions(at::ScalarType type, const Dims& dims) {
  return is_real_floating(type) && !dims.input_sizes().empty() &&
         !TORCH_STATICALLY_KNOWN_TRUE(dims.length().sym_ge(UINT32_MAX));
}

// Zeros, with the incoming gradient at each index. It is contiguous, as torch's is.
template <int kSign>
struct IndexedGrad : Operator {
  static constexpr const char* name = kSign > 0 ? "max_with_indices_grad" : "min_with_indices_grad";
  static constexpr const char* schema =
      "(Tensor out_grad, Tensor indices, SymInt[] input_sizes, int dim, bool keepdim=False) -> Tensor";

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
    if (!has_short_positions(g.scalar_type(), dims)) return stock(g, indices, sizes, dim, keepdim);
    Tensor dx = at::empty_symint(sizes, g.options());
    run_backward({.dims = dims, .layout = dx.sym_strides(), .record = indices.contiguous(), .grad = g, .dx = dx},
                 Selection::first);
    return dx;
  }

  static Tensor stock(const Tensor& g, const Tensor& indices, Sizes sizes, int64_t dim, bool keepdim) {
    const Dims dims = checked(g, indices, sizes, dim, keepdim);
    // An index that is out of range selects nothing, where `scatter` would end the CUDA context.
    const Tensor places = indices.clamp_min(0).clamp_max(dims.length() - 1);
    const Tensor values = dims.unsqueeze(at::where(places.eq(indices), g, g.new_zeros({})));
    const Tensor zeros = values.new_zeros_symint(sizes);
    // vmap has no rule for the form that writes in place.
    return at::areAnyTensorSubclassLike({g, indices}) ? zeros.scatter(dim, dims.unsqueeze(places), values)
                                                      : zeros.scatter_(dim, dims.unsqueeze(places), values);
  }
};

template <int kSign>
struct Indexed : Operator {
  static constexpr const char* name = kSign > 0 ? "max_with_indices" : "min_with_indices";
  static constexpr const char* schema = "(Tensor x, int dim, bool keepdim=False) -> (Tensor values, Tensor indices)";

  static Pair kernel(const Tensor& x, int64_t dim, bool keepdim) {
    const Dims dims(name, dim, x.sym_sizes(), keepdim);
    dims.check_not_empty(name, /*all_axes=*/false);
    if (!has_short_positions(x.scalar_type(), dims)) return stock(x, dim, keepdim);
    const Tensor values = at::empty_symint(dims.result_sizes(), x.options());
    const Tensor indices = at::empty_symint(dims.result_sizes(), x.options().dtype(at::kLong));
    run_extremum({.dims = dims, .layout = dense_strides(x), .x = x, .out = values, .record = indices}, kSign,
                 Selection::first);
    return {values, indices};
  }

  static Pair stock(const Tensor& x, int64_t dim, bool keepdim) {
    return kSign > 0 ? at::max(x, dim, keepdim) : at::min(x, dim, keepdim);
  }

  static auto saved(const Pair& results, const Tensor& x, int64_t dim, bool keepdim) {
    return std::tuple(std::get<1>(results), x.sym_sizes().vec(), dim, keepdim);
  }

  static Tensor backward(const Backprop& back, const Tensor& indices, const SizeVector& sizes, int64_t dim,
                         bool keepdim) {
    return call<IndexedGrad<kSign>>(back[0], indices, Sizes(sizes), dim, keepdim);
  }

  static Pair mapped(const Tensor& x, int64_t dim, bool keepdim) {
    if (x.dim() == 0) return stock(x, dim, keepdim);
    return call_mapped<Indexed>({x.dim()}, x, c10::maybe_wrap_dim(dim, x.dim()) + 1, keepdim);
  }

  static Tensor tangent(const Tangents& d, const Pair& results, const Tensor& x, int64_t dim, bool keepdim) {
    if (x.dim() == 0) return d[0].clone();
    const Tensor picked = d[0].gather(dim, Dims(name, dim, x.sym_sizes(), keepdim).unsqueeze(std::get<1>(results)));
    return keepdim ? picked : picked.squeeze(dim);
  }

  static Verdict verdict(CallSite& site, const Tensor& x, int64_t dim, bool /*keepdim*/) {
    return x.is_complex() ? kInvalid : reduction_verdict(site, x, dim, {}, stock_slowdown(site, x), 0, "it is large");
  }
  static std::vector<Rule> replaces() {
    return {rule<Indexed>(kSign > 0 ? "max" : "min", kSign > 0 ? "max.dim" : "min.dim", Keys::both)};
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchops, library) { define<Indexed<1>, Indexed<-1>, IndexedGrad<1>, IndexedGrad<-1>>(library); }

}  // namespace torchops
