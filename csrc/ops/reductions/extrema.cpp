// amax, amin, max and min, and their public gradients.
#include <ATen/OpMathType.h>

#include "ops/reductions/records.h"

namespace torchops {
namespace {

constexpr bool is_maximum(Selective kind) { return kind == Selective::amax || kind == Selective::max; }

Tensor stock_extremum(Selective kind, const Tensor& x, at::IntArrayRef dim, bool keepdim) {
  return is_maximum(kind) ? at::amax(x, dim, keepdim) : at::amin(x, dim, keepdim);
}

// Going forward alone, torch's kernels match ours except on such rows.
bool has_short_rows(const Tensor& x, at::IntArrayRef dim) {
  int64_t length = 1;
  bool innermost = false;
  for (const int64_t d : dim) {
    length *= x.size(d);
    innermost |= x.stride(d) == 1 && x.size(d) > 1;
  }
  return x.is_contiguous() && innermost && length <= 256;
}

template <Selective kKind>
struct Extremum : Operator {
  static constexpr const char* name = name_of(kKind);
  static constexpr const char* schema = "(Tensor x, int[1] dim=[], bool keepdim=False) -> Tensor";

  static Dims checked(const Tensor& x, at::IntArrayRef dim, bool keepdim) {
    Dims dims(name, dim, x.sym_sizes(), keepdim);
    dims.check_not_empty(name, dim.empty());
    return dims;
  }

  static Tensor kernel(const Tensor& x, at::IntArrayRef dim, bool keepdim) {
    return extremum_kernel(kKind, x, checked(x, dim, keepdim), dense_strides(x));
  }

  static Tensor stock(const Tensor& x, at::IntArrayRef axes, bool keepdim) {
    // ONNX has to be told the axes.
    const auto dim = axes.empty() ? at::IntArrayRef(Dims(name, axes, x.sym_sizes(), keepdim).list()).vec() : axes.vec();
    if (selection_of(kKind) == Selection::equal || !x.is_floating_point())
      return stock_extremum(kKind, x, dim, keepdim);
    // The mean of the NaNs is NaN too, and its gradient is shared among them as max's must be.
    const Tensor nan = x.isnan();
    const Tensor count = nan.sum(dim, keepdim);
    const Tensor mean = at::where(nan, x, 0).sum(dim, keepdim, x.scalar_type()).div(count.clamp_min(1));
    return at::where(count.gt(0), mean, stock_extremum(kKind, at::where(nan, 0, x), dim, keepdim));
  }

  static Tensor record(const Tensor& x, at::IntArrayRef dim, bool keepdim) {
    checked(x, dim, keepdim);
    return is_real_floating(x.scalar_type()) ? record_selective(kKind, x, dim, keepdim)
                                             : stock_extremum(kKind, x, dim, keepdim);
  }

  static Tensor mapped(const Tensor& x, at::IntArrayRef dim, bool keepdim) {
    return reduce_mapped<Extremum>(x, dim, keepdim);
  }

  // These three serve only torch.func and forward AD, where there is no record.
  static auto saved(const Tensor& out, const Tensor& x, at::IntArrayRef dim, bool keepdim) {
    return std::tuple(x, out, dim.vec(), keepdim);
  }
  static Tensor backward(const Backprop& back, const Tensor& x, const Tensor& out, const std::vector<int64_t>& dim,
                         bool keepdim) {
    return selective_gradient(kKind, x, out, back[0], Dims(name, dim, x.sym_sizes(), keepdim));
  }
  static Tensor tangent(const Tangents& d, const Tensor& out, const Tensor& x, at::IntArrayRef dim, bool keepdim) {
    const Tensor ties = tying(kKind, x, Dims(name, dim, x.sym_sizes(), keepdim).unsqueeze(out));
    const Tensor total = at::where(ties, d[0], 0).sum(dim, keepdim, at::toOpMathType(x.scalar_type()));
    return total.div(ties.sum(dim, keepdim)).to(x.scalar_type());
  }

  static Verdict verdict(CallSite& site, const Tensor& x, at::IntArrayRef dim, bool /*keepdim*/) {
    if (x.is_complex()) return kUnsupportedType;
    if (site.differentiates(x)) return reduction_verdict(site, x, dim, {}, 1, kSelectingPasses, kOnePassGradient);
    const Verdict if_short = reduction_verdict(site, x, dim, {}, stock_slowdown(site, x), 0, "its rows are short");
    return if_short.is_taken() && !has_short_rows(x, dim) ? kNothingToGain : if_short;
  }
  static auto of_all(const Tensor& x) { return std::tuple(x, at::IntArrayRef(), false); }
  static std::vector<Rule> replaces() {
    return {selection_of(kKind) == Selection::equal ? rule<Extremum>(name, name, Keys::both)
                                                    : rule<Extremum, of_all>(name, name, Keys::both)};
  }
};

constexpr const char* kGradientNames[] = {"nansum_grad", "amax_grad", "amin_grad", "max_grad", "min_grad"};

template <Selective kKind>
struct ExtremumGrad : Operator {
  static constexpr const char* name = kGradientNames[static_cast<int64_t>(kKind)];
  static constexpr const char* schema =
      "(Tensor x, Tensor out, Tensor out_grad, int[1] dim=[], bool keepdim=False) -> Tensor";
  static constexpr Autograd autograd = Autograd::composite;

  static Tensor kernel(const Tensor& x, const Tensor& out, const Tensor& out_grad, at::IntArrayRef dim, bool keepdim) {
    const Dims dims(name, dim, x.sym_sizes(), keepdim);
    dims.check_not_empty(name, dim.empty());
    dims.check_result(name, "out", out);
    dims.check_result(name, "out_grad", out_grad);
    check_alike(name, "out", out, "x", x);
    check_alike(name, "out_grad", out_grad, "x", x);
    TORCH_CHECK(engine_type(x.scalar_type()) && !x.is_complex(), "torchops.", name,
                ": x must be int32, int64, float16, bfloat16, float32 or float64, but it is ", x.scalar_type());
    return selective_gradient(kKind, x, out, out_grad, dims);
  }
};

template <Selective... kKinds>
void define_extrema(torch::Library& library) {
  define<Extremum<kKinds>..., ExtremumGrad<kKinds>...>(library);
}

}  // namespace

Tensor extremum_kernel(Selective kind, const Tensor& x, const Dims& dims, Sizes layout, const Tensor& record) {
  if (!is_real_floating(x.scalar_type())) return stock_extremum(kind, x, dims.list(), dims.keepdim());
  Tensor out = at::empty_symint(dims.result_sizes(), x.options());
  run_extremum({.dims = dims, .layout = layout, .x = x, .out = out, .record = record}, is_maximum(kind) ? 1 : -1,
               selection_of(kind));
  return out;
}

TORCH_LIBRARY_FRAGMENT(torchops, library) {
  define_extrema<Selective::amax, Selective::amin, Selective::max, Selective::min>(library);
}

}  // namespace torchops
