// matmul_max, and the checks of its operands.
#include <ATen/OpMathType.h>
#include <ATen/ops/matmul.h>
#include <ATen/ops/where.h>

#include "ops/einsum/pairs.h"
#include "ops/fused/maxima.h"
#include "ops/products/product.h"

namespace torchops {
namespace {

struct MatmulMax : Operator {
  static constexpr const char* name = "matmul_max";
  static constexpr const char* schema = "(Tensor x, Tensor y, *, Tensor? mask=None) -> (Tensor values, Tensor indices)";
  static constexpr Autocast autocast = Autocast::lower_precision;

  static Pair kernel(const Tensor& x, const Tensor& y, const OptionalTensor& mask) {
    const Scores s(name, x, y, mask);
    const Maxima found = maximise(s, mask ? Adjustments{hiding(s.mask)} : Adjustments(), x.scalar_type(), false);
    return {found.values, found.indices};
  }

  static Pair stock(const Tensor& x, const Tensor& y, const OptionalTensor& mask) {
    const Tensor scores = at::matmul(x, y);
    return (mask ? adjusted(scores, {hiding(*mask)}) : scores).max(-1);
  }

  static auto saved(const Pair& results, const Tensor& x, const Tensor& y, const OptionalTensor& mask) {
    return std::tuple(x, y, std::get<1>(results), mask.value_or(Tensor()));
  }

  static Pair backward(const Backprop& back, const Tensor& x, const Tensor& y, const Tensor& indices,
                       const Tensor& mask) {
    return matmul_max_grad(x, y, indices, back[0], {back.wants(0), back.wants(1)}, if_defined(mask));
  }

  static Pair mapped(const Tensor& x, const Tensor& y, const OptionalTensor& mask) {
    const Scores s(name, x, y, mask);
    const Mapping mapping = mapping_of(x, y, mask);
    const c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::FuncTorchBatched);
    const auto unwrap = [&](const Tensor& t) { return mapping.unwrap(t, s.rank() + 1); };
    Tensor left = unwrap(x);
    // A mask does not add axes to the scores, so where it alone is mapped, x takes the axis with a stride of 0.
    if (!mapping.maps(x) && !mapping.maps(y)) {
      SizeVector sizes(left.sym_sizes().begin(), left.sym_sizes().end());
      sizes[0] = mapping.size();
      left = left.expand_symint(sizes);
    }
    const auto [values, indices] = matmul_max(left, unwrap(y), change_tensor(mask, unwrap));
    return {mapping.wrap(values), mapping.wrap(indices)};
  }

  // Only the chosen column of each row counts, and not even that if it is hidden.
  static Tensor tangent(const Tangents& d, const Pair& results, const Tensor& x, const Tensor& y,
                        const OptionalTensor& mask) {
    const Tensor places = std::get<1>(results).unsqueeze(-1);
    const auto term = [&](const Tensor& left, const Tensor& right) {
      if (!left.defined() || !right.defined()) return Tensor();
      const Tensor columns = with_rank(right.mT(), places.dim()).take_along_dim(places, -2);
      return left.to(at::toOpMathType(x.scalar_type())).mul(columns).sum(-1);
    };
    const Tensor sums = plus(term(d[0], y), term(x, d[1])).to(x.scalar_type());
    return mask ? at::where(Scores(name, x, y, mask).mask_at(std::get<1>(results)), sums, 0) : sums;
  }
};

}  // namespace

Scores::Scores(const char* op, const Tensor& left, const Tensor& right, const OptionalTensor& shown) {
  TORCH_CHECK(left.dim() >= 2 && right.dim() >= 2, "torchops.", op, ": x ", left.sym_sizes(), " and y ",
              right.sym_sizes(), " must have at least 2 dimensions");
  sizes = product_sizes({op}, left, right, {});
  TORCH_CHECK(is_real_floating(left.scalar_type()), "torchops.", op, " takes real floating types, not ",
              left.scalar_type());
  TORCH_CHECK_INDEX(
      !TORCH_GUARD_OR_FALSE(sizes.back().sym_eq(0)) && !TORCH_STATICALLY_KNOWN_TRUE(sizes.back().sym_gt(INT32_MAX)),
      "torchops.", op, ": y ", right.sym_sizes(), " must have from 1 to 2^31 - 1 columns");
  x = with_rank(left, sizes.size());
  y = with_rank(right, sizes.size()).mT().unsqueeze(-3);
  sizes.pop_back();
  if (shown) mask = broadcast(op, "mask", *shown, at::kBool);
}

Tensor Scores::broadcast(const char* op, const char* name, const Tensor& t, at::ScalarType type) const {
  TORCH_CHECK(t.scalar_type() == type && t.device() == x.device(), "torchops.", op, ": ", name, " must be ",
              type == at::kBool ? "bool" : c10::toString(type), " on ", x.device(), ", but it is ", t.scalar_type(),
              " on ", t.device());
  SizeVector all = sizes;
  all.push_back(columns());
  const auto both = broadcast_sizes(all, t.sym_sizes());
  TORCH_CHECK(both && same_sizes(*both, all), "torchops.", op, ": ", name, " ", t.sym_sizes(),
              " does not broadcast to the scores ", Sizes(all));
  return with_rank(t, all.size());
}

Tensor Scores::mask_at(const Tensor& places) const {
  SizeVector all = sizes;
  all.push_back(columns());
  return mask.expand_symint(all).gather(-1, places.unsqueeze(-1)).squeeze(-1);
}

std::array<at::DimVector, 3> Scores::groups() const {
  std::array<at::DimVector, 3> found;
  for (int64_t d = 0; d < rank(); ++d) found[spans(x, d) == spans(y, d) ? 0 : spans(x, d) ? 1 : 2].push_back(d);
  return found;
}

Pair matmul_max(const Tensor& x, const Tensor& y, const OptionalTensor& mask) { return call<MatmulMax>(x, y, mask); }

TORCH_LIBRARY_FRAGMENT(torchops, library) { define<MatmulMax>(library); }

}  // namespace torchops
