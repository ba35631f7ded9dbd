// What nansum and the extrema share: a forward that leaves a record, and a backward that spreads by it.
#pragma once

#include "ops/reductions/passes.h"
#include "ops/support/operator.h"

namespace torchops {

// The operators whose gradient depends on x. The numbers appear in traced programs, so they never change.
enum class Selective : int64_t { nansum = 0, amax = 1, amin = 2, max = 3, min = 4 };

constexpr const char* name_of(Selective kind) {
  constexpr const char* kNames[] = {"nansum", "amax", "amin", "max", "min"};
  return kNames[static_cast<int64_t>(kind)];
}

using OptionalType = std::optional<at::ScalarType>;

// The forward kernels. If `record` is defined they fill it too, in the order of `layout`.
Tensor sum_kernel(SumKind kind, const Tensor& x, const Dims& dims, OptionalType dtype, Sizes layout,
                  const Tensor& record = {});
Tensor extremum_kernel(Selective kind, const Tensor& x, const Dims& dims, Sizes layout, const Tensor& record = {});

// The forward through its autograd Function.
Tensor record_selective(Selective kind, const Tensor& x, at::IntArrayRef dim, bool keepdim, OptionalType dtype = {});

// The gradient from x itself, with no earlier record. `out` is undefined for nansum.
Tensor selective_gradient(Selective kind, const Tensor& x, const Tensor& out, const Tensor& out_grad, const Dims& dims);

// Which elements an extremum selects. `result` broadcasts against x.
Tensor tying(Selective kind, const Tensor& x, const Tensor& result);

constexpr Selection selection_of(Selective kind) {
  if (kind == Selective::nansum) return Selection::not_nan;
  return kind == Selective::amax || kind == Selective::amin ? Selection::equal : Selection::equal_or_nan;
}

// A gradient in its operand's dtype. A real operand takes the real part.
inline Tensor as_gradient(const Tensor& g, at::ScalarType type, bool copy = false) {
  return (g.is_complex() && !c10::isComplexType(type) ? at::real(g) : g).to(type, /*non_blocking=*/false, copy);
}

// The batching rule of a reduction along several axes.
template <class Op, class... Rest>
Tensor reduce_mapped(const Tensor& x, at::IntArrayRef dim, bool keepdim, const Rest&... rest) {
  if (x.dim() == 0) return Op::stock(x, dim, keepdim, rest...);
  at::DimVector axes = Dims(Op::name, dim, x.sym_sizes(), keepdim).list();
  for (int64_t& axis : axes) ++axis;
  return call_mapped<Op>({x.dim()}, x, at::IntArrayRef(axes), keepdim, rest...);
}

// The switch's verdict on a reduction. Torch's forward takes `slowdown` times as long as a pass over x, and it makes
// `more_passes` than we do, with the gradient.
Verdict reduction_verdict(const CallSite& site, const Tensor& x, at::IntArrayRef dim, OptionalType dtype,
                          double slowdown, int more_passes, const char* reason);

// How much slower than the memory torch's reductions are, but for extrema of long rows, which match ours.
double stock_slowdown(const CallSite& site, const Tensor& x);

// Torch compares, counts, divides and multiplies for a gradient that we write in one pass.
constexpr int kSelectingPasses = 3;
constexpr const char* kOnePassGradient = "its gradient takes one pass";

// torchops::sum, through the dispatcher, in x's own dtype.
Tensor sum(const Tensor& x, at::IntArrayRef dim, bool keepdim = false);

}  // namespace torchops
