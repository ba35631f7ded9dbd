// What a compiled product, its adjustments and a maximum become.
//
// The values come from one operator that is not differentiable. Their gradient is that of a surrogate: an expression in
// differentiable operators that has the same derivative. Nothing reads its value, so the compiler drops its forward.
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/einsum.h>

#include <sstream>

#include "ops/einsum/verdict.h"
#include "ops/fused/maxima.h"

namespace torchops {
namespace {

// `values`, with the gradient of `surrogate`.
struct Surrogate {
  static Tensor forward(const Tensor& /*surrogate*/, const Tensor& values) { return values.clone(); }
  static std::tuple<> saved(const Tensor& /*out*/, const Tensor& /*surrogate*/, const Tensor& /*values*/) { return {}; }
  static Tensor backward(const Backprop& back) { return back[0]; }
};

// Zeros, with the gradient of the scores of x y that `indices` chooses.
struct ChosenScores {
  static Tensor forward(const Tensor& x, const Tensor& /*y*/, const Tensor& indices) {
    return x.new_zeros_symint(indices.sym_sizes());
  }
  static auto saved(const Tensor& /*out*/, const Tensor& x, const Tensor& y, const Tensor& indices) {
    return std::tuple(x, y, indices);
  }
  static Pair backward(const Backprop& back, const Tensor& x, const Tensor& y, const Tensor& indices) {
    return matmul_max_grad(x, y, indices, back[0], {back.wants(0), back.wants(1)}, std::nullopt);
  }
};

// A cast would otherwise store every repeat.
Tensor unexpanded(Tensor t) {
  for (int64_t d = 0; d < t.dim() && !t.requires_grad(); ++d) {
    if (TORCH_STATICALLY_KNOWN_TRUE(t.sym_stride(d).sym_eq(0))) t = t.slice(d, 0, 1);
  }
  return t;
}

using OptionalTensors = std::optional<c10::List<Tensor>>;

enum class Maximum : uint8_t { max, amax, argmax };

// einsum(equation, x, y) in `dtype`, adjusted in `result`, and reduced along `dim`. Only one factor may move along
// `dim`, and every label that the scores lack must be in both.
class MaxChain {
 public:
  MaxChain(const char* name, std::string_view equation, const Tensor& x, const Tensor& y, OptionalTensor linear_bias,
           int64_t dim, at::ScalarType dtype, at::ScalarType result)
      : name_(name), equation_(equation), factors_{x.to(dtype), y.to(dtype)}, result_(result) {
    const Aligned all = aligned(factors_);
    rank_ = all.equation.result_rank;
    along_ = c10::maybe_wrap_dim(dim, rank_, /*wrap_scalar=*/false);
    if (!linear_bias) return;
    TORCH_CHECK(equation == "...k,jk->...j", "torchops.", name, ": only a linear layer has a bias");
    linear_bias_ = linear_bias->to(dtype).expand_symint(y.sym_size(0));
  }

  // Each word of `steps` is torch's name for an adjustment. `scale` multiplies by its constant, and has no operand.
  void adjust(std::string_view steps, const c10::List<double>& constants, const OptionalTensors& given,
              const OptionalTensor& hidden) {
    const std::vector<Tensor> operands = given ? given->vec() : std::vector<Tensor>();
    std::istringstream words{std::string(steps)};
    size_t used = 0;
    for (std::string word; words >> word;) {
      const size_t i = adjustments_.size();
      TORCH_CHECK(i < constants.size() && (word == "scale" || used < operands.size()), "torchops.", name_, ": '", word,
                  "' lacks its constant or its operand");
      adjustments_.push_back(
          adjustment_of(word, constants[i], word == "scale" ? Tensor() : unexpanded(operands[used++])));
    }
    if (hidden) adjustments_.push_back(hiding(hidden->logical_not()));
  }

  bool has_learned_factor() const {
    return std::any_of(adjustments_.begin(), adjustments_.end(), [](const Adjustment& a) {
      return a.kind == Adjustment::Kind::multiply && a.operand.requires_grad();
    });
  }

  bool differentiates() const {
    return factors_[0].requires_grad() || factors_[1].requires_grad() ||
           (linear_bias_.defined() && linear_bias_.requires_grad()) ||
           std::any_of(adjustments_.begin(), adjustments_.end(),
                       [](const Adjustment& a) { return a.operand.defined() && a.operand.requires_grad(); });
  }

  // The values and the indices.
  Pair reduce(Maximum reduction, bool keepdim) const {
    const bool records = at::GradMode::is_enabled() && differentiates() && reduction != Maximum::argmax;
    TORCH_CHECK(!records || !has_learned_factor(), "torchops.", name_, ": a factor of the scores has no gradient");
    const auto finish = [&](const Tensor& t) { return keepdim ? t.squeeze(-1).unsqueeze(along_) : t.squeeze(-1); };
    if (reduction == Maximum::max && is_matmul_max()) {
      const auto [x, y] = matrices(factors_);
      const auto [values, indices] =
          matmul_max(x, y, adjustments_.empty() ? OptionalTensor() : arranged(adjustments_[0].operand));
      return {finish(values), finish(indices)};
    }
    const Maxima found = maxima(records && reduction == Maximum::amax);
    if (!records) return {finish(found.values), finish(found.indices)};
    const Tensor surrogate = reduction == Maximum::amax ? mean_of_ties(found) : chosen(found.indices);
    return {finish(call_with_autograd<Surrogate>(surrogate, found.values)), finish(found.indices)};
  }

  // Inductor would store the scores, and adjust them as it reads them. For a gradient it writes them again, and
  // multiplies them twice.
  Verdict verdict(CallSite& site, Maximum reduction) const {
    const bool records = differentiates() && reduction != Maximum::argmax;
    if (records && has_learned_factor()) return declined("a factor of the scores needs a gradient");
    const strided::Target target = site.target(factors_[0]);
    Cost ours = price(target, [&] { maxima(records && reduction == Maximum::amax); });
    const auto [forward, scores] = stock_products(site, {factors_[0].detach(), factors_[1].detach()});
    const auto pass = [&](int64_t bytes) { return Cost::of_pass(static_cast<double>(bytes), target); };
    const int64_t stored = bytes_of(scores);
    const Cost products = records ? stock_products(site, factors_).first : forward;
    Cost stock = (records ? products + pass(stored) : products) + pass(stored);
    // Adjusting them makes its reduction take twice as long, and its backward read and write their gradient once more.
    if (!adjustments_.empty()) stock.device += (records ? 3 : 1) * pass(stored).device;
    stock.peak_bytes = stored;
    const int64_t results = scores.numel() / scores.size(along_);
    // Inductor may compute an operand as it reads the scores, and has to store it for us.
    for (const Adjustment& a : adjustments_) {
      ours.device += pass(bytes_of(a.operand)).device - pass(0).device;
      ours.peak_bytes += bytes_of(a.operand);
    }
    if (linear_bias_.defined()) {
      const int64_t copied = bytes_of(factors_[0]) + bytes_of(factors_[1]);
      ours += pass(2 * copied);
      ours.peak_bytes += copied;
    }
    if (records && reduction == Maximum::amax) {
      // Both sides write all of the scores' gradient and multiply it. Inductor keeps a byte for each score, and we keep
      // a bit. Its kernels that find, count and expand the ties are bound by their instructions, as is the one that it
      // makes to expand our bits, and each side's take about as long as this many passes over the scores.
      constexpr int kInductorsTiePasses = 6, kOurTiePasses = 5;
      stock = products;
      ours += Cost{stock.device - forward.device + kOurTiePasses * pass(stored).device, stock.host};
      ours.peak_bytes = std::max(ours.peak_bytes, stored) + scores.numel() / 8 + 12 * results;
      stock += Cost{kInductorsTiePasses * pass(stored).device, 2 * pass(stored).host, stored + scores.numel()};
    } else if (records) {
      // For each result, the backward lists and sorts five words, and reads a row of each operand.
      const int64_t row_bytes = matrices(factors_)[0].size(-1) * factors_[0].element_size();
      ours += 2 * pass(results * (row_bytes + 16));
      ours.peak_bytes += 20 * results;
    }
    return weigh(site, ours, stock, "its scores need not be stored");
  }

 private:
  using Both = std::array<Tensor, 2>;

  Adjustment adjustment_of(const std::string& word, double constant, const Tensor& operand) const {
    using Kind = Adjustment::Kind;
    if (word == "scale") return {{Kind::scale, constant}, {}};
    if (word == "mul") return {{Kind::multiply, 0}, operand.to(result_)};
    if (word == "add") return {{Kind::add, 0}, operand.to(result_)};
    if (word == "sub") return {{Kind::add, 0}, operand.to(result_).neg()};
    TORCH_CHECK(word == "where" || word == "masked_fill", "torchops.", name_, ": '", word, "' is no adjustment");
    return {{Kind::fill, constant}, word == "where" ? operand : operand.logical_not()};
  }

  Aligned aligned(const Both& factors) const {
    std::optional<Aligned> all = align_all(equation_, factors);
    TORCH_CHECK(all, "torchops.", name_, ": the operands do not fit the equation ", equation_);
    return *std::move(all);
  }

  // The axes that are kept all become batch axes, which the kernel folds, and x has one row.
  Both matrices(const Both& factors) const {
    Aligned all = aligned(factors);
    if (spans(all.operands[0], along_)) std::swap(all.operands[0], all.operands[1]);
    TORCH_CHECK(!spans(all.operands[0], along_) && all.equation.rank > rank_, "torchops.", name_, ": ", equation_,
                " has no columns along axis ", along_);
    TORCH_CHECK(same_sizes(all.operands[0].sym_sizes().slice(rank_), all.operands[1].sym_sizes().slice(rank_)),
                "torchops.", name_, ": ", equation_, " sums an axis of one operand alone");
    const auto matrix = [&](const Tensor& t) { return t.flatten(rank_).movedim(along_, -2); };
    return {matrix(all.operands[0]), matrix(all.operands[1]).mT()};
  }

  // From the einsum's axes to those of the matrices' product.
  Tensor arranged(const Tensor& t) const {
    TORCH_CHECK(t.dim() <= rank_, "torchops.", name_, ": ", t.sym_sizes(), " has more axes than the scores");
    return with_rank(t, rank_).movedim(along_, -1).unsqueeze(-2);
  }

  Adjustments arranged(Adjustments all) const {
    for (Adjustment& a : all) a.operand = a.operand.defined() ? arranged(a.operand) : a.operand;
    return all;
  }

  bool is_matmul_max() const {
    const auto hides = [](const Adjustment& a) { return a.kind == Adjustment::Kind::fill && a.constant == -HUGE_VAL; };
    return !linear_bias_.defined() && result_ == factors_[0].scalar_type() &&
           (adjustments_.empty() || (adjustments_.size() == 1 && hides(adjustments_[0])));
  }

  // Torch adds a linear layer's bias before it rounds the product. So the bias becomes one more term of each sum,
  // padded to keep the rows aligned.
  Maxima maxima(bool finds_ties) const {
    constexpr int64_t kPadding = 8;
    Both factors = factors_;
    if (linear_bias_.defined()) {
      const Tensor column = at::constant_pad_nd(linear_bias_.unsqueeze(1), {0, kPadding - 1});
      factors = {at::constant_pad_nd(factors[0], {0, kPadding}, 1), at::cat({factors[1], column}, 1)};
    }
    const auto [x, y] = matrices(factors);
    return adjusted_max(x, y, arranged(adjustments_), result_, finds_ties);
  }

  // For the surrogates, which need not round as torch does.
  Adjustments with_linear_bias() const {
    Adjustments all = adjustments_;
    if (linear_bias_.defined()) all.insert(all.begin(), {{Adjustment::Kind::add, 0}, linear_bias_.to(result_)});
    return all;
  }

  // The surrogate of `max`. A term is chosen as the product of 1 and itself, since gather's backward would store
  // a gradient for every score.
  Tensor chosen(const Tensor& indices) const {
    Adjustments own = arranged(with_linear_bias());
    for (Adjustment& a : own) {
      if (!a.operand.defined()) continue;
      SizeVector sizes = indices.sym_sizes().vec();
      sizes.push_back(a.operand.sym_size(-1));
      if (is_one(sizes.back())) {
        a.operand = a.operand.squeeze(-1);
      } else if (a.kind == Adjustment::Kind::add) {
        sizes.back() = 1;
        a.operand = call_with_autograd<ChosenScores>(a.operand.new_ones_symint(sizes), a.operand, indices);
      } else {
        a.operand = a.operand.expand_symint(sizes).gather(-1, indices.unsqueeze(-1)).squeeze(-1);
      }
    }
    const auto [x, y] = matrices(factors_);
    return adjusted(call_with_autograd<ChosenScores>(x, y, indices).to(result_), own);
  }

  // The surrogate of `amax`. Any number of scores may tie, so its backward multiplies all of their gradient.
  Tensor mean_of_ties(const Maxima& found) const {
    const Tensor scores = adjusted(at::einsum(equation_, factors_).to(result_), with_linear_bias());
    const Tensor tied = found.tied(scores.sym_size(along_)).squeeze(-2).movedim(-1, along_);
    return scores.mul(tied).sum(along_).unsqueeze(-1).div(found.tie_counts);
  }

  // What the products cost Inductor, with the gradients that these factors need, and a stand-in for the scores.
  std::pair<Cost, Tensor> stock_products(const CallSite& site, const Both& factors) const {
    CallSite own = site;
    own.unshared = factors;
    Pricing pricing(own, factors);
    const at::AutoDispatchBelowADInplaceOrView guard;
    const Tensor scores = evaluate(aligned(factors), {}, pricing);
    return {pricing.stock.total(), scores};
  }

  const char* name_;
  std::string_view equation_;
  Both factors_;
  Tensor linear_bias_;
  Adjustments adjustments_;
  at::ScalarType result_;
  int64_t rank_ = 0, along_ = 0;
};

#define TORCHOPS_MAX_CHAIN                                                                               \
  "(str equation, Tensor x, Tensor y, Tensor? hidden, int dim, bool keepdim, ScalarType dtype, Tensor? " \
  "linear_bias=None, "                                                                                   \
  "str steps=\"\", float[] constants=[], Tensor[]? operands=None, ScalarType? result=None) -> "

// The scores take `steps`, and last become -inf where `hidden` is true. The types are those that autocast gave the
// chain.
template <Maximum kReduction>
struct EinsumReduced : Operator {
  static constexpr const char* name = kReduction == Maximum::max    ? "_einsum_max"
                                      : kReduction == Maximum::amax ? "_einsum_amax"
                                                                    : "_einsum_argmax";
  static constexpr const char* schema =
      kReduction == Maximum::max ? TORCHOPS_MAX_CHAIN "(Tensor, Tensor)" : TORCHOPS_MAX_CHAIN "Tensor";
  static constexpr Autograd autograd = Autograd::decomposed;

  static std::conditional_t<kReduction == Maximum::max, Pair, Tensor> kernel(
      std::string_view equation, const Tensor& x, const Tensor& y, const OptionalTensor& hidden, int64_t dim,
      bool keepdim, at::ScalarType dtype, const OptionalTensor& linear_bias, std::string_view steps,
      const c10::List<double>& constants, const OptionalTensors& operands, std::optional<at::ScalarType> result) {
    const c10::impl::ExcludeDispatchKeyGuard guard(c10::autocast_dispatch_keyset);
    MaxChain chain(name, equation, x, y, linear_bias, dim, dtype, result.value_or(dtype));
    chain.adjust(steps, constants, operands, hidden);
    const auto [values, indices] = chain.reduce(kReduction, keepdim);
    if constexpr (kReduction == Maximum::max) {
      return {values, indices};
    } else {
      return kReduction == Maximum::amax ? values : indices;
    }
  }

  static Verdict verdict(CallSite& site, std::string_view equation, const Tensor& x, const Tensor& y,
                         const OptionalTensor& hidden, int64_t dim, bool /*keepdim*/, at::ScalarType dtype,
                         const OptionalTensor& linear_bias, std::string_view steps, const c10::List<double>& constants,
                         const OptionalTensors& operands, std::optional<at::ScalarType> result) {
    const c10::impl::ExcludeDispatchKeyGuard guard(c10::autocast_dispatch_keyset);
    const at::AutoGradMode keeps_requires_grad(true);
    MaxChain chain(name, equation, x, y, linear_bias, dim, dtype, result.value_or(dtype));
    chain.adjust(steps, constants, operands, hidden);
    return chain.verdict(site, kReduction);
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchops, library) {
  define<EinsumReduced<Maximum::max>, EinsumReduced<Maximum::amax>, EinsumReduced<Maximum::argmax>>(library);
}

}  // namespace torchops
