// linear_cross_entropy and its gradient. With a mean or a sum, the forward works the gradients out as it goes, and the
// backward only scales and rounds them.
#include <ATen/OpMathType.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/core/Reduction.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/where.h>

#include "ops/fused/token_losses.h"
#include "ops/support/autocast.h"
#include "ops/support/copy.h"

namespace torchops {
namespace {

using Triple = std::tuple<Tensor, Tensor, Tensor>;
using Wanted = std::array<bool, 3>;

constexpr const char* kName = "linear_cross_entropy";

at::Reduction::Reduction reduction_of(std::string_view name) {
  TORCH_CHECK_VALUE(name == "mean" || name == "sum" || name == "none", "torchops.", kName,
                    ": reduction must be 'mean', 'sum' or 'none', not '", name, "'");
  return name == "mean" ? at::Reduction::Mean : name == "sum" ? at::Reduction::Sum : at::Reduction::None;
}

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
    return reduction == at::Reduction::Sum ? losses.sum() : losses.sum().div(row_weights().sum());
  }

  // What each row's loss gets of the incoming gradient. A mean of no rows passes on nothing.
  Tensor share_of(const Tensor& g) const {
    if (reduction != at::Reduction::Mean) return g;
    const Tensor total = row_weights().sum();
    return at::where(total.eq(0), 0, g.div(total));
  }

  // The rows' losses, and gradients that are still to be multiplied by the last of these. The logits' gradient has to
  // fit their type, so it is scaled to at most 1, or in fp16 to near the top of the range, whatever the loss's scale.
  std::array<Tensor, 5> pass(Wanted wanted, const Tensor& row_gradients = {}) const {
    TokenJob job{rows(), weights, target.flatten(), bias, wide_weights(), {}, ignored, smoothing, wanted};
    Tensor unit;
    if (wanted[0] || wanted[1] || wanted[2]) {
      unit = input.new_full({}, input.scalar_type() == at::kHalf ? 0x1p-14 : 1.0, wide());
      if (class_weights) unit = unit.mul(scale_of(*job.class_weights));
      if (row_gradients.defined()) unit = unit.mul(scale_of(row_gradients));
      job.scales = (row_gradients.defined() ? row_gradients.flatten().div(unit) : unit.reciprocal())
                       .expand_symint(job.targets.sym_sizes());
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
    return {finish(0, input), finish(1, weights), finish(2, bias.value_or(Tensor()))};
  }

  // The gradients from nothing but the operands.
  Triple gradients(const Tensor& g, Wanted wanted) const {
    if (needs_graph(input, weights, bias, g) || is_transformed(input, weights, bias, g) || is_foreign(g))
      return differentiable_gradients(g, wanted);
    if (!wanted[0] && !wanted[1] && !wanted[2]) return {};
    const bool by_row = reduction == at::Reduction::None;
    const auto [losses, dx, dw, db, unit] = pass(wanted, by_row ? g : Tensor());
    return rounded({dx, dw, db}, by_row ? unit : unit.mul(share_of(g)), wanted);
  }

  // These store all of the logits.
  Triple differentiable_gradients(const Tensor& g, Wanted wanted) const {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const Tensor x = rows().to(wide());
    const Tensor w = weights.to(wide());
    const Tensor shares = at::linear(x, w, bias ? OptionalTensor(bias->to(wide())) : bias).softmax(1);
    const Tensor each = wide_weights().value_or(w.new_ones_symint(w.sym_size(0)));
    const Tensor chosen =
        target.flatten().unsqueeze(1).eq(each.new_ones_symint(w.sym_size(0), at::kLong).cumsum(0).sub(1));
    const Tensor aim =
        each.mul(chosen.to(wide()).mul(1 - smoothing).add(each.new_full({}, smoothing).div(w.sym_size(0))));
    const Tensor scales = at::where(target.ne(ignored), share_of(g), 0).flatten().unsqueeze(1);
    const Tensor logits = shares.mul(aim.sum(1, true)).sub(aim).mul(scales);
    const auto finish = [&](const Tensor& t, const Tensor& operand) {
      const Tensor result = t.to(operand.scalar_type()).view_symint(operand.sym_sizes());
      return is_transformed(result) ? result : with_strides(result, dense_strides(operand));
    };
    return {wanted[0] ? finish(logits.mm(w), input) : Tensor(),
            wanted[1] ? finish(logits.t().mm(x), weights) : Tensor(),
            wanted[2] ? finish(logits.sum(0), *bias) : Tensor()};
  }
};

struct LossFunction : torch::autograd::Function<LossFunction> {
  static Tensor forward(AutogradContext* ctx, const Tensor& input, const Tensor& weights, const OptionalTensor& bias,
                        const Loss& loss) {
    const bool early = loss.reduction != at::Reduction::None;
    const auto [losses, dx, dw, db, unit] = loss.pass(
        {early && input.requires_grad(), early && weights.requires_grad(), early && bias && bias->requires_grad()});
    ctx->set_materialize_grads(false);
    ctx->save_for_backward({input, weights, loss.target, bias.value_or(Tensor()), loss.class_weights.value_or(Tensor()),
                            dx, dw, db, unit});
    ctx->saved_data["options"] = std::tuple(loss.reduction, loss.ignored, loss.smoothing);
    // A view of what an operator made could not be written to.
    return early ? loss.reduce(losses) : loss.reduce(losses).clone();
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    if (!grads[0].defined()) return variable_list(4);
    const variable_list t = saved_tensors(ctx);
    const auto [reduction, ignored, smoothing] = ctx->saved_data["options"].to<std::tuple<int64_t, int64_t, double>>();
    const Loss loss{t[0], t[1], t[2], if_defined(t[3]), if_defined(t[4]), reduction, ignored, smoothing};
    const Wanted wanted{ctx->needs_input_grad(0), ctx->needs_input_grad(1), t[3].defined() && ctx->needs_input_grad(2)};
    const Tensor g = strided_gradient(grads[0]);
    const auto [dx, dw, db] = t[8].defined() && !at::GradMode::is_enabled()
                                  ? loss.rounded({t[5], t[6], t[7]}, t[8].mul(loss.share_of(g)), wanted)
                                  : loss.gradients(g, wanted);
    return {dx, dw, db, Tensor()};
  }
};

constexpr int64_t kUsuallyIgnored = -100;

struct LinearCrossEntropy {
  static constexpr const char* name = kName;

  static Tensor kernel(const Tensor& input, const Tensor& weights, const Tensor& target, const OptionalTensor& bias,
                       const OptionalTensor& class_weights, std::string_view reduction, std::optional<int64_t> ignored,
                       double smoothing) {
    const Loss loss{
        input,    weights, target, bias, class_weights, reduction_of(reduction), ignored.value_or(kUsuallyIgnored),
        smoothing};
    const bool has_probabilities = target.is_floating_point();
    if (has_probabilities || is_transformed(input, weights, target, bias, class_weights) ||
        any_tensor(is_foreign, input, weights, target, bias, class_weights)) {
      const Tensor logits = at::linear(loss.rows(), weights, bias);
      const Tensor all = at::cross_entropy_loss(logits.to(loss.wide()),
                                                has_probabilities ? target.reshape_as(logits) : target.flatten(),
                                                loss.wide_weights(), loss.reduction, loss.ignored, smoothing);
      return loss.reduction == at::Reduction::None ? all.view_symint(input.sym_sizes().slice(0, input.dim() - 1)) : all;
    }
    loss.check();
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    return needs_graph(input, weights, bias) ? LossFunction::apply(input, weights, bias, loss)
                                             : loss.reduce(loss.pass({})[0]);
  }
};

struct LinearCrossEntropyGrad {
  static constexpr const char* name = "linear_cross_entropy_grad";

  static Triple kernel(const Tensor& input, const Tensor& weights, const Tensor& target, const Tensor& g, Wanted wanted,
                       const OptionalTensor& bias, const OptionalTensor& class_weights, std::string_view reduction,
                       std::optional<int64_t> ignored, double smoothing) {
    const Loss loss{
        input,    weights, target, bias, class_weights, reduction_of(reduction), ignored.value_or(kUsuallyIgnored),
        smoothing};
    check_sizes(name, "out_grad", g, "the loss", loss.reduction == at::Reduction::None ? target.sym_sizes() : Sizes());
    return loss.check().gradients(g.to(loss.wide()), {wanted[0], wanted[1], wanted[2] && bias});
  }
};

// What a compiled linear layer and cross_entropy become: the rows are flattened, and both types are given.
struct FlatCrossEntropy {
  static constexpr const char* name = "_flat_cross_entropy";

  static Tensor kernel(const Tensor& input, const Tensor& weights, const Tensor& target, const OptionalTensor& bias,
                       const OptionalTensor& class_weights, std::string_view reduction, int64_t ignored,
                       double smoothing, at::ScalarType product, at::ScalarType result) {
    // Autocast may have been different where the layer stood.
    const c10::impl::ExcludeDispatchKeyGuard guard(c10::autocast_dispatch_keyset);
    const Tensor rows = input.dim() == 1 ? input.unsqueeze(0) : input.flatten(0, -2);
    return LinearCrossEntropy::kernel(rows.to(product), weights.to(product), target,
                                      bias ? OptionalTensor(bias->to(product)) : bias, class_weights, reduction,
                                      ignored, smoothing)
        .to(result);
  }
};

// The product's operands are cast, and not the classes' weights.
template <at::DeviceType kDevice>
Tensor autocast_loss(const Tensor& input, const Tensor& weights, const Tensor& target, const OptionalTensor& bias,
                     const OptionalTensor& class_weights, std::string_view reduction, std::optional<int64_t> ignored,
                     double smoothing) {
  const c10::impl::ExcludeDispatchKeyGuard guard(at::autocast::get_autocast_dispatch_key_from_device_type(kDevice));
  const auto cast = [](const auto& t) {
    return at::autocast::cached_cast(at::autocast::get_autocast_dtype(kDevice), t, kDevice);
  };
  return call<LinearCrossEntropy>(cast(input), cast(weights), target, cast(bias), class_weights, reduction, ignored,
                                  smoothing);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchops, library) {
  const std::string options =
      "*, Tensor? linear_bias=None, Tensor? weight=None, str reduction=\"mean\", int? ignore_index=None, "
      "float label_smoothing=0.0)";
  define_decomposed<LinearCrossEntropy>(
      library, ("(Tensor input, Tensor linear_weight, Tensor target, " + options + " -> Tensor").c_str());
  library.impl(kName, torch::dispatch(c10::DispatchKey::AutocastCPU, TORCH_FN(autocast_loss<at::kCPU>)));
  library.impl(kName, torch::dispatch(c10::DispatchKey::AutocastCUDA, TORCH_FN(autocast_loss<at::kCUDA>)));
  define_decomposed<LinearCrossEntropyGrad>(
      library,
      ("(Tensor input, Tensor linear_weight, Tensor target, Tensor out_grad, bool[3] output_mask=[True, True, True], " +
       options + " -> (Tensor, Tensor, Tensor)")
          .c_str());
  define_decomposed<FlatCrossEntropy>(
      library,
      "(Tensor input, Tensor linear_weight, Tensor target, Tensor? linear_bias, Tensor? weight, str reduction, "
      "int ignore_index, float label_smoothing, ScalarType product, ScalarType result) -> Tensor");
}

}  // namespace torchops
