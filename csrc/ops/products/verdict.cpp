// The switch's verdict on a product, and what it runs in the place of one.
#include <ATen/native/Resize.h>

#include <numeric>

#include "ops/products/budget.h"
#include "ops/products/product.h"
#include "ops/support/memo.h"
#include "ops/support/snapshot.h"
#include "strided/profiles/profile.h"

namespace torchops {
namespace {

constexpr const char* kBroadcast = "an operand is broadcast";

// The operands, or in the place of each that torch would save a copy of, what `keep` makes of it and an order of axes.
template <class Keep>
std::array<Tensor, 2> as_torch_keeps(const CallSite& site, const ProductOptions& options, const Tensor& x,
                                     const Tensor& y, Keep keep) {
  std::array<Tensor, 2> operands{x, y};
  if (options.is_blas_call || (x.dim() <= 2 && y.dim() <= 2)) return operands;
  const Matrices left = left_of(x, "x", false);
  const Matrices right = right_of(y, "y", options.transpose_y);
  const std::array<bool, 2> copies = stock_copies(left, right);
  const std::array<bool, 2> saves{site.differentiates(y), site.differentiates(x)};
  for (const size_t i : {0, 1}) {
    if (!copies.at(i) || !saves.at(i)) continue;
    Tensor& t = operands.at(i);
    // The batch goes in the result's order. The backward sums over folded rows, which then lie in one run, and
    // otherwise each matrix keeps its own order, so that the copy transposes nothing.
    at::DimVector order(t.dim());
    std::iota(order.begin(), order.end(), 0);
    if (t.stride(-2) < t.stride(-1) && stock_lowering(left, right) != Lowering::folds_left)
      std::swap(order.back(), order[order.size() - 2]);
    t = keep(t, order);
  }
  return operands;
}

Verdict weigh_product(CallSite& site, const ProductOptions& options, const Tensor& x, const Tensor& y,
                      const OptionalTensor& addend) {
  SizeVector sizes;
  try {
    sizes = product_sizes(options, x, y, addend);
  } catch (const c10::Error&) {
    return kInvalid;
  }
  if (!x.is_complex() && (options.alpha.isComplex() || options.beta.isComplex())) return kInvalid;
  const Matrices left = left_of(x, "x", options.transpose_x);
  const Matrices right = right_of(y, "y", options.transpose_y);
  StockPrice stock;
  stock.add_matmul(site, left, right, addend.value_or(Tensor()));
  const std::array<Tensor, 2> kept =
      as_torch_keeps(site, options, x, y, [&](const Tensor& t, at::IntArrayRef order) { return site.keep(t, order); });
  // The CPU's BLAS calls are ATen's own, so only its copies, and its reading of a broadcast operand again, can be
  // saved.
  if (!site.target(x).cuda) {
    if (!stock.expands() && stock_lowering(left, right) == Lowering::batched) return kNothingToGain;
    const Cost rereading = Cost::of_pass(static_cast<double>(stock.expanded_bytes), site.target(x));
    return weigh(site, site.keeping, stock.expands() ? stock.copying + rereading : stock.copying, kBroadcast);
  }
  const int64_t result = c10::multiply_integers(c10::asIntArrayRefUnchecked(sizes)) * x.element_size();
  // Torch sums the gradient of any addend but a row as we do.
  const bool is_row = addend && addend->dim() == 1 && y.dim() == 2 && addend->sym_size(0) == sizes.back();
  const std::array wanted{site.differentiates(x), site.differentiates(y), is_row && site.differentiates(*addend)};
  return weigh_products(site, stock, x, bytes_of(x) + bytes_of(y) + result, [&] {
    const Tensor first = meta_twin(kept[0]);
    const Tensor second = meta_twin(kept[1]);
    const OptionalTensor added = if_defined(meta_twin(addend.value_or(Tensor())));
    product_gradients(options, first, second, added, product_kernel(options, first, second, added), wanted);
  });
}

// Whether our kernels can write the result where it has to go, as they would a fresh one.
bool is_writable(const Tensor& out, const Tensor& x, const Tensor& y, const OptionalTensor& addend) {
  const bool shared =
      out.is_alias_of(x) || out.is_alias_of(y) || (addend && !out.is_same(*addend) && out.is_alias_of(*addend));
  return !shared && out.is_non_overlapping_and_dense() && alignment(out) == strided::kVectorBytes && !out.is_conj() &&
         !out.is_neg();
}

}  // namespace

Verdict weigh_products(const CallSite& site, const StockPrice& stock, const Tensor& operand, int64_t bytes,
                       c10::function_ref<void()> issue_ours) {
  const strided::Target target = site.target(operand);
  // The flag is set to get the same bits at every batch size, and another kernel would give other ones.
  if (!target.split_k) return declined("split-K is forbidden");
  // Inductor's calls are repaired as it makes them, at the sizes that they then have.
  if (stock.faulty && site.peer == Peer::eager) return {Verdict::Outcome::required, "cuBLAS may get it wrong"};
  // It pads them for free where it can, and what it misses is taken at the kernel level.
  if (site.peer == Peer::inductor && stock.large && !stock.aligned && !stock.batched &&
      at::isReducedFloatingType(operand.scalar_type()))
    return declined("Inductor aligns large matrices itself");
  const Cost theirs = stock.total();
  // Planning a new shape takes the host hundreds of microseconds, so a call that stock finishes soon is not weighed.
  const strided::TorchCosts& costs = target.profile().torch;
  const double bound = stock.aligned && !stock.batched ? costs.plain_bound_us : costs.launch_bound_us;
  if (!stock.copies() && ((stock.large && stock.aligned) || theirs.device < stock.calls * bound)) return kNothingToGain;
  const Cost products = price(target, issue_ours);
  Cost ours = products + site.keeping;
  if (stock.has_vector && !stock.copies() && ours.device > costs.vector_share * theirs.device) return kNothingToGain;
  // Only memory beyond the peer's copies and beyond a product's usual scratch counts, and a saving buys no time.
  ours.peak_bytes =
      std::max<int64_t>(products.peak_bytes + site.keeping.peak_bytes - theirs.peak_bytes - most_scratch(bytes), 0);
  return weigh(site, ours, {theirs.device, theirs.host},
               stock.expands()  ? kBroadcast
               : stock.copies() ? "torch would copy it"
                                : "cuBLAS is slow on it");
}

Verdict product_verdict(CallSite& site, ProductOptions options, const Tensor& x, const Tensor& y,
                        const OptionalTensor& addend) {
  if (site.peer == Peer::inductor) return weigh_product(site, options, x, y, addend);
  options.stands_in = true;
  thread_local Memo<Verdict> verdicts;
  verdicts.at(site.target(x))
      .with({options.transpose_y, options.is_blas_call, options.alpha.isComplex() || options.beta.isComplex(),
             to_complex(options.beta) == 0.0, to_complex(options.beta) == 1.0, to_complex(options.alpha) == 0.0});
  for (const Tensor* t : {&x, &y, addend ? &*addend : nullptr}) {
    if (t != nullptr) verdicts.with_layout(*t).with({t->requires_grad(), is_differentiated(*t)});
  }
  const Verdict verdict = verdicts.get([&] { return weigh_product(site, options, x, y, addend); });
  if (!verdict.is_taken() || !site.out.defined()) return verdict;
  const bool fits = !site.in_place || site.out.sym_sizes() == Sizes(product_sizes(options, x, y, {}));
  if (!fits || site.out.dtype() != x.dtype()) return kInvalid;
  return verdict.outcome == Verdict::Outcome::required || is_writable(site.out, x, y, addend) ? verdict
                                                                                              : kNothingToGain;
}

Tensor substitute_product(const CallSite& site, ProductOptions options, const Tensor& x, const Tensor& y,
                          const OptionalTensor& addend) {
  if (const Tensor& out = site.out; out.defined()) {
    at::native::resize_output_symint(out, product_sizes(options, x, y, {}));
    is_writable(out, x, y, addend) ? write_product(options, x, y, addend, out)
                                   : void(out.copy_(product_kernel(options, x, y, addend)));
    return out;
  }
  options.stands_in = true;
  const std::array<Tensor, 2> kept = as_torch_keeps(site, options, x, y, snapshot);
  options.copied_x = !kept[0].is_same(x);
  options.copied_y = !kept[1].is_same(y);
  const auto forward = [&] {
    const at::AutoDispatchBelowADInplaceOrView guard;
    return product_kernel(options, kept[0], kept[1], addend);
  };
  if (!any_tensor(is_differentiated, x, y, addend)) return forward();
  return record_product(options, kept[0], kept[1], addend, forward);
}

}  // namespace torchops
