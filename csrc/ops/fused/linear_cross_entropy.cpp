// linear_cross_entropy and its gradient. With a mean or a sum, the forward works the gradients out as it goes, and the
// backward only scales and rounds them.
#include "ops/fused/linear_cross_entropy.h"

#include <ATen/OpMathType.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/where.h>

#include "ops/products/product.h"
#include "ops/support/copy.h"

namespace torchops {
namespace {

using Wanted = std::array<bool, 3>;

constexpr const char* kName = "linear_cross_entropy";

// The largest magnitude, or 1 if all are 0.
Tensor scale_of(const Tensor& t) {
  if (TORCH_GUARD_OR_FALSE(t.sym_numel().sym_eq(0))) return t.new_ones({});
  const Tensor largest = t.detach().abs().amax();
  return at::where(largest.eq(0), 1, largest);
}

struct Loss {
  Tensor input, weights, target;
  OptionalTensor bias, class_weights;
  int64_t reduction, ignored;
  double smoothing;
  LogitMap map;
  OptionalTensor row_factors;

  // Torch also takes byte targets and a bias of one element, and ignores a negative smoothing.
  static Loss of(const Tensor& input, const Tensor& weights, const Tensor& target, const OptionalTensor& bias,
                 const OptionalTensor& class_weights, const LossOptions& options) {
    constexpr int64_t kUsuallyIgnored = -100;
    const bool repeats = bias && weights.dim() == 2 && bias->dim() <= 1 && is_one(bias->sym_numel());
    return {input,
            weights,
            target.scalar_type() == at::kByte ? target.to(at::kLong) : target,
            repeats ? bias->expand_symint(weights.sym_size(0)) : bias,
            class_weights,
            reduction_of(options.reduction),
            options.ignored.value_or(kUsuallyIgnored),
            options.smoothing < 0 ? 0 : options.smoothing,
            options.map,
            options.row_factors};
  }

  at::ScalarType wide() const { return at::toOpMathType(input.scalar_type()); }
  Tensor rows() const { return input.dim() == 1 ? input.unsqueeze(0) : input.flatten(0, -2); }
  OptionalTensor wide_weights() const {
    return class_weights ? OptionalTensor(class_weights->to(wide())) : std::nullopt;
  }

  const Loss& check() const {
    TORCH_CHECK(input.dim() >= 1, "torchops.", kName, ": input must have at least 1 dimension");
    check_sizes(kName, "target", target, "input's leading axes", input.sym_sizes().slice(0, input.dim() - 1));
    TORCH_CHECK(!class_weights || !needs_graph(*class_weights), "torchops.", kName,
                ": weight cannot be differentiated");
    return *this;
  }

  // Each row's weight, which is 0 for an ignored one.
  Tensor row_weights() const {
    const Tensor counts = target.ne(ignored);
    if (!class_weights) return counts.to(wide());
    return at::where(counts, wide_weights()->take(target.clamp_min(0).clamp_max(weights.sym_size(0) - 1)), 0);
  }

  Tensor reduce(const Tensor& losses) const {
    if (reduction == at::Reduction::None) return losses.view_symint(target.sym_sizes());
    if (row_factors) return losses.mul(row_factors->flatten()).sum();
    return reduction == at::Reduction::Sum ? losses.sum() : losses.sum().div(row_weights().sum());
  }

  // What each row's loss gets of the incoming gradient. A mean of no rows passes on nothing, and one of rows whose
  // weights total zero passes on NaN.
  Tensor share_of(const Tensor& g) const {
    if (reduction != at::Reduction::Mean) return g;
    const Tensor total = row_weights().sum();
    const Tensor share = at::where(total.eq(0), 0, g.div(total));
    return class_weights ? share.masked_fill(total.eq(0).logical_and(target.ne(ignored).any()), NAN) : share;
  }

  // The rows' losses, and gradients that are still to be multiplied by the last of these. The logits' gradient has to
  // fit their type, so it is scaled to at most 1, or in fp16 to near the top of the range, whatever the loss's scale.
  std::array<Tensor, 5> pass(Wanted wanted, const Tensor& row_gradients = {}) const {
    TokenJob job{rows(), weights, target.flatten(), bias, wide_weights(), {}, ignored, smoothing, wanted, map};
    Tensor unit;
    if (wanted[0] || wanted[1] || wanted[2]) {
      unit = input.new_full({}, input.scalar_type() == at::kHalf ? 0x1p-14 : 1.0, wide());
      if (class_weights) unit = unit.mul(scale_of(*job.class_weights));
      if (row_gradients.defined()) unit = unit.mul(scale_of(row_gradients));
      job.scales = (row_gradients.defined() ? row_gradients.flatten().div(unit) : unit.reciprocal())
                       .expand_symint(job.targets.sym_sizes());
      if (map.scale != 1) unit = unit.mul(map.scale);
    }
    const auto [losses, dx, dw, db] = token_losses(job);
    return {losses, dx, dw, db, unit};
  }

  Triple rounded(const std::array<Tensor, 3>& sums, const Tensor& factor, Wanted wanted) const {
    const auto finish = [&](size_t i, const Tensor& operand) {
      if (!wanted[i]) return Tensor();
      check_sizes(kName, "a saved gradient", sums[i], "its operand",
                  i == 0 ? rows().sym_sizes().vec() : operand.sym_sizes().vec());
      const Tensor product = scaled_as(sums[i], factor, operand.scalar_type()).view_symint(operand.sym_sizes());
      return with_strides(product, dense_strides(operand));
    };
    // A factor of NaN must not reach the rows that are ignored.
    const Tensor dx = finish(0, input);
    const bool may_be_nan = wanted[0] && class_weights && reduction == at::Reduction::Mean;
    return {may_be_nan ? with_strides(dx.masked_fill(target.eq(ignored).unsqueeze(-1), 0), dx.sym_strides()) : dx,
            finish(1, weights), finish(2, bias.value_or(Tensor()))};
  }

  // The gradients from nothing but the operands.
  Triple gradients(const Tensor& g, Wanted wanted) const {
    if (needs_graph(input, weights, bias, g) || needs_stock(input, weights, bias, g))
      return differentiable_gradients(row_factors ? row_factors->mul(g) : g, wanted);
    if (!wanted[0] && !wanted[1] && !wanted[2]) return {};
    const bool by_row = reduction == at::Reduction::None;
    const auto [losses, dx, dw, db, unit] = pass(wanted, by_row ? g : row_factors.value_or(Tensor()));
    return rounded({dx, dw, db}, by_row ? unit : unit.mul(share_of(g)), wanted);
  }

  // Whether all the logits, which torch holds three times in the accumulator type, take less memory than the wide
  // gradients that `pass` would keep. That is so for few rows or few classes.
  bool has_few_logits() const {
    if (weights.dim() != 2) return false;
    const c10::SymInt tokens = target.sym_numel();
    const c10::SymInt classes = weights.sym_size(0);
    const c10::SymInt gradient_rows = (input.requires_grad() ? tokens : 0) + (weights.requires_grad() ? classes : 0);
    return TORCH_STATICALLY_KNOWN_TRUE((3 * tokens * classes).sym_le(gradient_rows * weights.sym_size(1)));
  }

  // From the whole of the logits, in differentiable operators.
  Tensor of_all_logits() const {
    check_tokens({rows(), weights, target.flatten(), bias, wide_weights(), {}, ignored, smoothing, {}, map});
    const Tensor logits = mapped(torchops::linear(rows(), weights, bias).to(wide()), map);
    const Tensor losses =
        at::cross_entropy_loss(logits, target.flatten(), wide_weights(), at::Reduction::None, ignored, smoothing);
    return reduce(losses);
  }

  // These store all of the logits.
  Triple differentiable_gradients(const Tensor& g, Wanted wanted) const {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const Tensor x = rows().to(wide());
    const Tensor w = weights.to(wide());
    const Tensor z = mapped(torchops::linear(x, w, bias ? OptionalTensor(bias->to(wide())) : bias), map);
    const Tensor each = wide_weights().value_or(w.new_ones_symint(w.sym_size(0)));
    const Tensor chosen =
        target.flatten().unsqueeze(1).eq(each.new_ones_symint(w.sym_size(0), at::kLong).cumsum(0).sub(1));
    const Tensor aim =
        each.mul(chosen.to(wide()).mul(1 - smoothing).add(each.new_full({}, smoothing).div(w.sym_size(0))));
    const Tensor scales = at::where(target.ne(ignored), share_of(g), 0).reshape_symint({x.sym_size(0), 1});
    Tensor logits = z.softmax(1).mul(aim.sum(1, true)).sub(aim).mul(scales.mul(map.scale));
    if (map.cap) logits = logits.mul(slope_of_cap(z, *map.cap));
    const auto finish = [&](const Tensor& t, const Tensor& operand) {
      const Tensor result = t.to(operand.scalar_type()).view_symint(operand.sym_sizes());
      return is_transformed(result) ? result : with_strides(result, dense_strides(operand));
    };
    return {wanted[0] ? finish(torchops::matmul(logits, w, false, false), input) : Tensor(),
            wanted[1] ? finish(torchops::matmul(logits, x, /*transpose_x=*/true, false), weights) : Tensor(),
            wanted[2] ? finish(logits.sum(0), *bias) : Tensor()};
  }
};

// `sums` carries what `pass` makes from the forward to `saved`.
struct LossDerivative {
  static Tensor forward(const Tensor& input, const Tensor& weights, const OptionalTensor& bias, const Loss& loss,
                        std::array<Tensor, 5>* sums) {
    const Wanted wanted{input.requires_grad(), weights.requires_grad(), bias && bias->requires_grad()};
    *sums = loss.pass(differentiates_early(loss.reduction, wanted) ? wanted : Wanted{},
                      loss.row_factors.value_or(Tensor()));
    // A view of what an operator made could not be written to.
    return loss.reduction != at::Reduction::None ? loss.reduce(sums->front()) : loss.reduce(sums->front()).clone();
  }

  static auto saved(const Tensor& /*out*/, const Tensor& input, const Tensor& weights, const OptionalTensor& bias,
                    const Loss& loss, std::array<Tensor, 5>* sums) {
    const auto& [losses, dx, dw, db, unit] = *sums;
    return std::tuple(input, weights, loss.target, bias.value_or(Tensor()), loss.class_weights.value_or(Tensor()), dx,
                      dw, db, unit, loss.reduction, loss.ignored, loss.smoothing, loss.map.scale, loss.map.cap,
                      loss.row_factors.value_or(Tensor()));
  }

  static Triple backward(const Backprop& back, const Tensor& input, const Tensor& weights, const Tensor& target,
                         const Tensor& bias, const Tensor& class_weights, const Tensor& dx, const Tensor& dw,
                         const Tensor& db, const Tensor& unit, int64_t reduction, int64_t ignored, double smoothing,
                         double scale, std::optional<double> cap, const Tensor& row_factors) {
    const Loss loss{input,     weights, target,    if_defined(bias), if_defined(class_weights),
                    reduction, ignored, smoothing, {scale, cap},     if_defined(row_factors)};
    const Wanted wanted{back.wants(0), back.wants(1), bias.defined() && back.wants(2)};
    if (!unit.defined() || at::GradMode::is_enabled()) return loss.gradients(back[0], wanted);
    if (reduction != at::Reduction::None) return loss.rounded({dx, dw, db}, unit.mul(loss.share_of(back[0])), wanted);
    const Tensor of_rows = at::where(target.ne(ignored), back[0], 0).flatten().unsqueeze(1);
    return loss.rounded({dx.mul(of_rows), dw, db}, unit, wanted);
  }
};

#define TORCHOPS_LOSS_OPTIONS                                                                                \
  "*, Tensor? linear_bias=None, Tensor? weight=None, str reduction=\"mean\", int? ignore_index=None, float " \
  "label_smoothing=0.0, float logit_scale=1.0, float? softcap=None)"

struct LinearCrossEntropy : Operator {
  static constexpr const char* name = kName;
  static constexpr const char* schema =
      "(Tensor input, Tensor linear_weight, Tensor target, " TORCHOPS_LOSS_OPTIONS " -> Tensor";
  static constexpr Autograd autograd = Autograd::decomposed;

  static Tensor kernel(const Tensor& input, const Tensor& weights, const Tensor& target, const OptionalTensor& bias,
                       const OptionalTensor& class_weights, std::string_view reduction, std::optional<int64_t> ignored,
                       double smoothing, double logit_scale, std::optional<double> softcap) {
    return linear_cross_entropy(input, weights, target, bias, class_weights,
                                {reduction, ignored, smoothing, logit_map(logit_scale, softcap)});
  }
};

struct LinearCrossEntropyGrad : Operator {
  static constexpr const char* name = "linear_cross_entropy_grad";
  static constexpr const char* schema =
      "(Tensor input, Tensor linear_weight, Tensor target, Tensor out_grad, bool[3] output_mask=[True, True, "
      "True], " TORCHOPS_LOSS_OPTIONS " -> (Tensor, Tensor, Tensor)";
  static constexpr Autograd autograd = Autograd::decomposed;

  static Triple kernel(const Tensor& input, const Tensor& weights, const Tensor& target, const Tensor& g, Wanted wanted,
                       const OptionalTensor& bias, const OptionalTensor& class_weights, std::string_view reduction,
                       std::optional<int64_t> ignored, double smoothing, double logit_scale,
                       std::optional<double> softcap) {
    const Loss loss = Loss::of(input, weights, target, bias, class_weights,
                               {reduction, ignored, smoothing, logit_map(logit_scale, softcap)});
    check_sizes(name, "out_grad", g, "the loss", loss.reduction == at::Reduction::None ? target.sym_sizes() : Sizes());
    const auto [dx, dw, db] = loss.check().gradients(g.to(loss.wide()), {wanted[0], wanted[1], wanted[2] && bias});
    return {dx, dw, db.defined() ? db.sum_to_size_symint(bias.value().sym_sizes()) : db};
  }
};

// The product's operands are cast, and not the classes' weights.
template <at::DeviceType kDevice>
Tensor autocast_loss(const Tensor& input, const Tensor& weights, const Tensor& target, const OptionalTensor& bias,
                     const OptionalTensor& class_weights, std::string_view reduction, std::optional<int64_t> ignored,
                     double smoothing, double logit_scale, std::optional<double> softcap) {
  const c10::impl::ExcludeDispatchKeyGuard guard(at::autocast::get_autocast_dispatch_key_from_device_type(kDevice));
  const auto cast = [](const auto& t) {
    return at::autocast::cached_cast(at::autocast::get_autocast_dtype(kDevice), t, kDevice);
  };
  return call<LinearCrossEntropy>(cast(input), cast(weights), target, cast(bias), class_weights, reduction, ignored,
                                  smoothing, logit_scale, softcap);
}

}  // namespace

at::Reduction::Reduction reduction_of(std::string_view name) {
  if (name == "elementwise_mean") return at::Reduction::Mean;
  TORCH_CHECK_VALUE(name == "mean" || name == "sum" || name == "none", "torchops.", kName,
                    ": reduction must be 'mean', 'sum' or 'none', not '", name, "'");
  return name == "mean" ? at::Reduction::Mean : name == "sum" ? at::Reduction::Sum : at::Reduction::None;
}

Tensor linear_cross_entropy(const Tensor& input, const Tensor& weights, const Tensor& target,
                            const OptionalTensor& bias, const OptionalTensor& class_weights,
                            const LossOptions& options) {
  const Loss loss = Loss::of(input, weights, target, bias, class_weights, options);
  const bool has_probabilities = target.is_floating_point();
  if (has_probabilities || needs_stock(input, weights, target, bias, class_weights)) {
    TORCH_CHECK(!options.row_factors, "torchops.", kName, ": only plain class indices take factors");
    const Tensor logits = torchops::linear(loss.rows(), weights, bias);
    const Tensor all = at::cross_entropy_loss(mapped(logits.to(loss.wide()), loss.map),
                                              has_probabilities ? target.reshape_as(logits) : target.flatten(),
                                              loss.wide_weights(), loss.reduction, loss.ignored, loss.smoothing);
    return loss.reduction == at::Reduction::None ? all.view_symint(input.sym_sizes().slice(0, input.dim() - 1)) : all;
  }
  loss.check();
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  if (!needs_graph(input, weights, bias)) return loss.reduce(loss.pass({})[0]);
  if (loss.has_few_logits()) return loss.of_all_logits();
  std::array<Tensor, 5> sums;
  return call_with_autograd<LossDerivative>(input, weights, loss.bias, loss, &sums);
}

TORCH_LIBRARY_FRAGMENT(torchops, library) {
  define<LinearCrossEntropy, LinearCrossEntropyGrad>(library);
  library.impl(kName, torch::dispatch(c10::DispatchKey::AutocastCPU, &autocast_loss<at::kCPU>));
  library.impl(kName, torch::dispatch(c10::DispatchKey::AutocastCUDA, &autocast_loss<at::kCUDA>));
}

}  // namespace torchops
