#include "ops/einsum/verdict.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>

#include "ops/einsum/saving.h"
#include "ops/reductions/passes.h"
#include "ops/support/memo.h"
#include "ops/support/snapshot.h"

namespace torchops {
namespace {

constexpr Verdict kNotAsAWhole = declined("nothing to gain as a whole");

bool is_view_of_any(const Tensor& t, at::TensorList tensors) {
  return std::any_of(tensors.begin(), tensors.end(), [&](const Tensor& other) { return t.is_alias_of(other); });
}

// The factors, or in the place of each that torch would save a copy of, what `keep` makes of it and an order of axes.
// Only the call's own operands can be written to.
template <class Keep>
std::array<Tensor, 2> as_einsum_keeps(const Factors& f, at::TensorList operands, std::array<bool, 2> saves, Keep keep) {
  std::array<Tensor, 2> kept{f.x, f.y};
  for (const size_t i : {0, 1}) {
    Tensor& t = kept.at(i);
    if (!saves.at(i) || !is_view_of_any(t, operands) || !grouped(f, i == 0).is_copied()) continue;
    t = keep(t, packed_order(f, i == 0));
  }
  return kept;
}

Verdict weigh_einsum(CallSite& site, std::string_view equation, at::TensorList operands, at::OptionalIntArrayRef path) {
  const bool alike =
      std::all_of(operands.begin(), operands.end(), [&](const Tensor& t) { return t.dtype() == operands[0].dtype(); });
  if (!alike || (path && !is_valid_path(*path, operands.size()))) return kNotAsAWhole;
  Pricing pricing(site, operands);
  const at::AutoDispatchBelowADInplaceOrView guard;
  const std::optional<Aligned> all = align_all(equation, operands);
  if (!all) return kInvalid;
  evaluate(*all, path.value_or(at::IntArrayRef()), pricing);
  // Torch's einsum expands nothing, and the CPU's BLAS calls are ATen's own.
  if (!site.target(operands[0]).cuda || pricing.stock.calls == 0) return kNotAsAWhole;
  const Verdict verdict =
      weigh_products(site, pricing.stock, operands[0], pricing.bytes, [&] { pricing.issue_ours(); });
  return verdict.outcome == Verdict::Outcome::no_gain ? kNotAsAWhole : verdict;
}

// A program may count on the layouts of torch's gradients.
struct StandingIn : Steps {
  explicit StandingIn(at::TensorList given) : operands(given) {}

  Tensor contract(const Factors& f) override {
    if (!any_tensor(is_differentiated, f.x, f.y)) return Steps::contract(f);
    const auto [x, y] = as_einsum_keeps(f, operands, {is_differentiated(f.y), is_differentiated(f.x)}, snapshot);
    return record_contraction(x, y, {f.dx(), f.dy(), f.result()}, /*exact=*/false);
  }

  at::TensorList operands;
};

}  // namespace

Pricing::Pricing(CallSite& site, at::TensorList operands) : site_(site), operands_(operands) {
  std::copy_if(operands.begin(), operands.end(), std::back_inserter(differentiated_),
               [&](const Tensor& t) { return site.differentiates(t); });
}

Tensor Pricing::sum(const Tensor& t, at::IntArrayRef dims) {
  const SizeVector sizes = Dims("einsum", dims, t.sym_sizes(), /*keepdim=*/true).result_sizes();
  return made_of(at::detail::empty_meta(c10::asIntArrayRefUnchecked(sizes), t.scalar_type()), t, t);
}

Tensor Pricing::multiply(const Tensor& x, const Tensor& y) {
  return made_of(at::detail::empty_meta(at::infer_size(x.sizes(), y.sizes()), x.scalar_type()), x, y);
}

Tensor Pricing::contract(const Factors& f) {
  const bool wants_dx = wants(f.x);
  const bool wants_dy = wants(f.y);
  stock.add_einsum(site_, grouped(f, true, wants_dx), grouped(f, false, wants_dy));
  const Geometry result = f.result();
  const Tensor out = at::detail::empty_strided_meta(c10::asIntArrayRefUnchecked(result.sizes),
                                                    c10::asIntArrayRefUnchecked(result.strides), f.x.scalar_type());
  bytes = std::max(bytes, bytes_of(f.x) + bytes_of(f.y) + bytes_of(out));
  const auto keep = [&](const Tensor& t, at::IntArrayRef order) { return site_.keep(t, order); };
  const std::array<Tensor, 2> kept = as_einsum_keeps(f, operands_, {wants_dy, wants_dx}, keep);
  const bool eager = site_.peer == Peer::eager;
  ours_.emplace_back([=, dx = eager ? f.dx() : geometry_of(kept[0]), dy = eager ? f.dy() : geometry_of(kept[1])] {
    const Tensor x = meta_twin(kept[0]);
    const Tensor y = meta_twin(kept[1]);
    contraction(x, y, result.sizes, result.strides);
    contraction_gradients(only_if(wants_dy, x), only_if(wants_dx, y), out, dx, dy, /*exact=*/false);
  });
  return made_of(out, f.x, f.y);
}

void Pricing::issue_ours() const {
  for (const auto& product : ours_) product();
}

bool Pricing::wants(const Tensor& t) const { return is_view_of_any(t, differentiated_); }

Tensor Pricing::made_of(const Tensor& result, const Tensor& x, const Tensor& y) {
  if (wants(x) || wants(y)) differentiated_.push_back(result);
  return result;
}

Verdict einsum_verdict(CallSite& site, std::string_view equation, at::TensorList operands,
                       at::OptionalIntArrayRef path) {
  if (site.peer == Peer::inductor) {
    const std::vector<int64_t> usual = default_path(equation, operands);
    return weigh_einsum(site, equation, operands, path || usual.empty() ? path : at::IntArrayRef(usual));
  }
  // There torch casts the operands of each product, and not those of the call.
  if (operands[0].is_cpu() && at::autocast::is_autocast_enabled(at::kCPU)) return kNotAsAWhole;
  thread_local Memo<Verdict> verdicts;
  verdicts.at(site.target(operands[0])).with(equation).with(path.value_or(at::IntArrayRef())).with({path.has_value()});
  for (const Tensor& t : operands) verdicts.with_layout(t).with({is_differentiated(t)});
  return verdicts.get([&] { return weigh_einsum(site, equation, operands, path); });
}

Tensor substitute_einsum(std::string_view equation, at::TensorList operands, at::OptionalIntArrayRef path) {
  const std::optional<Aligned> all = align_all(equation, operands);
  TORCH_INTERNAL_ASSERT(all);
  StandingIn steps(operands);
  return evaluate(*all, path.value_or(at::IntArrayRef()), steps);
}

}  // namespace torchops
