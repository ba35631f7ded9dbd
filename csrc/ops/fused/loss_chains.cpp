// What a compiled linear layer becomes, with the cross_entropy or the log_softmax and gather that follow it. The types
// of the product and of the result are those that autocast gave the chain.
#include <ATen/OpMathType.h>
#include <ATen/ops/empty.h>

#include "ops/fused/linear_cross_entropy.h"
#include "ops/products/product.h"

namespace torchops {
namespace {

Tensor loss_of_rows(const Tensor& input, const Tensor& weights, const Tensor& target, const OptionalTensor& bias,
                    const OptionalTensor& class_weights, at::ScalarType product, const LossOptions& options) {
  const c10::impl::ExcludeDispatchKeyGuard guard(c10::autocast_dispatch_keyset);
  const Tensor rows = input.dim() == 1 ? input.unsqueeze(0) : input.flatten(0, -2);
  return linear_cross_entropy(rows.to(product), weights.to(product), target,
                              bias ? OptionalTensor(bias->to(product)) : bias, class_weights, options);
}

// Inductor aligns the classes and keeps the logits, which it reads once forward and replaces by their gradient. We
// keep the gradients in the accumulator type. Either side holds that much for each loss that shares the head.
Verdict weigh_loss(CallSite& site, const Tensor& input, const Tensor& weights, const OptionalTensor& bias,
                   int64_t tokens, int64_t reduction) {
  const std::array wanted{site.differentiates(input), site.differentiates(weights), bias && site.differentiates(*bias)};
  const bool differentiates = wanted[0] || wanted[1] || wanted[2];
  TORCH_CHECK(weights.dim() == 2, "torchops.linear_cross_entropy: linear_weight must be a matrix");
  const strided::Target gpu = site.target(input);
  const at::ScalarType wide = at::toOpMathType(input.scalar_type());
  const auto dense = [&](at::IntArrayRef sizes, bool wants) {
    return at::empty(sizes, input.options()).set_requires_grad(wants);
  };
  const int64_t classes = strided::round_up(weights.size(0), 8);
  const Tensor x = dense({tokens, weights.size(1)}, wanted[0]);
  const Tensor head = dense({classes, weights.size(1)}, wanted[1]);
  StockPrice products;
  products.add_matmul(site, left_of(x, "x", false), right_of(head, "y", true), {});
  const int64_t logits = tokens * classes * x.element_size();
  const int64_t gradients = (wanted[0] ? bytes_of(x) : 0) + (wanted[1] ? bytes_of(head) : 0);
  const int64_t sums = gradients / x.element_size() * static_cast<int64_t>(c10::elementSize(wide));
  const int64_t held = differentiates ? site.similar_calls : 1;

  Cost stock = products.total() + (differentiates ? 3 : 1) * Cost::of_pass(static_cast<double>(logits), gpu);
  stock.peak_bytes = held * logits + gradients;
  const auto pass = [&](bool dx, bool dw) {
    return price(gpu, [&] {
      const Tensor targets = at::empty({tokens}, x.options().dtype(at::kLong));
      token_losses(
          {x, weights, targets, {}, {}, at::empty({tokens}, x.options().dtype(wide)), 0, 0, {dx, dw, false}, {}});
    });
  };
  Cost ours = pass(wanted[0], wanted[1]);
  if (differentiates) ours += Cost::of_pass(static_cast<double>(sums + gradients), gpu);
  const bool early = differentiates_early(reduction, wanted);
  if (!early) ours += pass(false, false);
  ours.peak_bytes = (early ? held : 1) * sums + std::max(ours.peak_bytes, gradients);
  const Verdict verdict = weigh(site, ours, stock, "its logits need not be stored");
  return early || verdict.is_taken() ? verdict : declined("nothing to gain, since its logits would be computed twice");
}

// The input's rows are flattened.
struct FlatCrossEntropy : Operator {
  static constexpr const char* name = "_flat_cross_entropy";
  static constexpr const char* schema =
      "(Tensor input, Tensor linear_weight, Tensor target, Tensor? linear_bias, Tensor? weight, str reduction, "
      "int ignore_index, float label_smoothing, ScalarType product, ScalarType result, float logit_scale=1.0, "
      "float? softcap=None) -> Tensor";
  static constexpr Autograd autograd = Autograd::decomposed;

  static Tensor kernel(const Tensor& input, const Tensor& weights, const Tensor& target, const OptionalTensor& bias,
                       const OptionalTensor& class_weights, std::string_view reduction, int64_t ignored,
                       double smoothing, at::ScalarType product, at::ScalarType result, double logit_scale,
                       std::optional<double> softcap) {
    const LossOptions options{reduction, ignored, smoothing, logit_map(logit_scale, softcap)};
    return loss_of_rows(input, weights, target, bias, class_weights, product, options).to(result);
  }

  static Verdict verdict(CallSite& site, const Tensor& input, const Tensor& weights, const Tensor& target,
                         const OptionalTensor& bias, const OptionalTensor& /*class_weights*/,
                         std::string_view reduction, int64_t /*ignored*/, double /*smoothing*/,
                         at::ScalarType /*product*/, at::ScalarType /*result*/, double /*logit_scale*/,
                         std::optional<double> /*softcap*/) {
    return weigh_loss(site, input, weights, bias, target.numel(), reduction_of(reduction));
  }
};

// `multiplier` times each row's log-probability of its index, in the index's sizes. Or the sum or the mean of those,
// each times its factor if there are any.
struct LogLikelihood : Operator {
  static constexpr const char* name = "_log_likelihood";
  static constexpr const char* schema =
      "(Tensor input, Tensor linear_weight, Tensor index, Tensor? linear_bias, Tensor? factors, str reduction, "
      "float multiplier, ScalarType product, ScalarType result, float logit_scale, float? softcap) -> Tensor";
  static constexpr Autograd autograd = Autograd::decomposed;

  static Tensor kernel(const Tensor& input, const Tensor& weights, const Tensor& index, const OptionalTensor& bias,
                       const OptionalTensor& factors, std::string_view reduction, double multiplier,
                       at::ScalarType product, at::ScalarType result, double logit_scale,
                       std::optional<double> softcap) {
    const int64_t kind = reduction_of(reduction);
    TORCH_CHECK(index.scalar_type() == at::kLong, "torchops.", name, ": index must be int64, not ",
                index.scalar_type());
    TORCH_CHECK(!factors || (kind != at::Reduction::None && !needs_graph(factors) && !factors->is_complex() &&
                             same_sizes(factors->sym_numel(), index.sym_numel())),
                "torchops.", name, ": a total may have one real factor for each index, which has no gradient");
    // gather ignores no index.
    LossOptions options{kind == at::Reduction::None ? "none" : "sum", INT64_MIN, 0, logit_map(logit_scale, softcap)};
    if (factors) options.row_factors = factors->flatten().to(at::toOpMathType(product));
    const Tensor loss = loss_of_rows(input, weights, index.flatten(), bias, {}, product, options).mul(-multiplier);
    if (kind == at::Reduction::None) return loss.view_symint(index.sym_sizes()).to(result);
    return (kind == at::Reduction::Mean ? loss.div(index.sym_numel()) : loss).to(result);
  }

  static Verdict verdict(CallSite& site, const Tensor& input, const Tensor& weights, const Tensor& index,
                         const OptionalTensor& bias, const OptionalTensor& factors, std::string_view reduction,
                         double /*multiplier*/, at::ScalarType /*product*/, at::ScalarType /*result*/,
                         double /*logit_scale*/, std::optional<double> /*softcap*/) {
    if (factors && site.differentiates(*factors)) return declined("a factor of the terms needs a gradient");
    return weigh_loss(site, input, weights, bias, index.numel(), reduction_of(reduction));
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchops, library) { define<FlatCrossEntropy, LogLikelihood>(library); }

}  // namespace torchops
