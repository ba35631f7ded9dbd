// The override's rules for einsum, and for a compiled multiply and sum.
#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/autocast_mode.h>

#include "ops/einsum/pairs.h"
#include "ops/override/products.h"
#include "ops/reductions/passes.h"
#include "ops/support/memo.h"
#include "ops/support/planning.h"
#include "strided/gemm/cost.h"

namespace torchops::override {
namespace {

// Unlike kNothingToGain, it lets the products that torch makes of the call be judged in their turn.
constexpr Verdict kNotAsAWhole{false, "nothing to gain as a whole"};

Tensor meta_like(const Blueprint& layout, at::ScalarType type) {
  return at::detail::empty_strided_meta(c10::asIntArrayRefUnchecked(layout.sizes),
                                        c10::asIntArrayRefUnchecked(layout.strides), type);
}

// Prices each product on both sides, and computes nothing. The other steps cost both the same.
class Pricing : public Steps {
 public:
  Pricing(at::TensorList operands, Peer peer, const strided::Target& target) : peer_(peer), target_(target) {
    for (const Tensor& t : operands) {
      if (peer == Peer::eager ? is_differentiated(t) : t.requires_grad()) differentiated_.push_back(t);
    }
  }

  Tensor sum(const Tensor& t, at::IntArrayRef dims) override {
    const SizeVector sizes = Dims("einsum", dims, t.sym_sizes(), /*keepdim=*/true).result_sizes();
    return made_of(at::detail::empty_meta(c10::asIntArrayRefUnchecked(sizes), t.scalar_type()), t, t);
  }

  Tensor multiply(const Tensor& x, const Tensor& y) override {
    return made_of(at::detail::empty_meta(at::infer_size(x.sizes(), y.sizes()), x.scalar_type()), x, y);
  }

  Tensor contract(const Factors& f) override {
    const auto axes = [](const Tensor& t, const at::DimVector& places) {
      strided::Axes<1> group;
      for (auto place = places.rbegin(); place != places.rend(); ++place) {
        if (t.size(*place) > 1) group.push_back({t.size(*place), {t.stride(*place)}});
      }
      return group;
    };
    add_stock_price(stock, {f.x, axes(f.x, f.batch), axes(f.x, f.rows), axes(f.x, f.summed), wants(f.x)},
                    {f.y, axes(f.y, f.batch), axes(f.y, f.summed), axes(f.y, f.columns), wants(f.y)}, peer_, target_);
    const at::ScalarType type = f.x.scalar_type();
    const Tensor out = meta_like(f.result(), type);
    products.push_back({f.x, f.y, out});
    if (wants(f.x)) products.push_back({out, f.y, meta_like(peer_ == Peer::eager ? f.dx() : blueprint_of(f.x), type)});
    if (wants(f.y)) products.push_back({out, f.x, meta_like(peer_ == Peer::eager ? f.dy() : blueprint_of(f.y), type)});
    return made_of(out, f.x, f.y);
  }

  double ours() const {
    double microseconds = 0;
    for (const auto& [x, y, out] : products) {
      const Multiplication product{unsorted(x, ""), unsorted(y, ""), unsorted(out, "")};
      microseconds += plan_of(product, target_)->microseconds + price_chunks(product, target_);
    }
    return microseconds;
  }

  StockPrice stock;
  std::vector<std::array<Tensor, 3>> products;

 private:
  bool wants(const Tensor& t) const {
    return std::any_of(differentiated_.begin(), differentiated_.end(),
                       [&](const Tensor& other) { return t.is_alias_of(other); });
  }

  Tensor made_of(const Tensor& result, const Tensor& x, const Tensor& y) {
    if (wants(x) || wants(y)) differentiated_.push_back(result);
    return result;
  }

  Peer peer_;
  const strided::Target& target_;
  std::vector<Tensor> differentiated_;
};

bool are_alike(at::TensorList operands) {
  return !operands.empty() && std::all_of(operands.begin(), operands.end(), [&](const Tensor& t) {
    return t.dtype() == operands[0].dtype() && is_blas_type(t.scalar_type()) && t.numel() != 0;
  });
}

Verdict weigh(std::string_view equation, at::TensorList operands, at::OptionalIntArrayRef path, Peer peer,
              const strided::Target& target) {
  // Torch's einsum expands nothing, and the CPU's BLAS calls are ATen's own.
  if (!target.cuda || !are_alike(operands) || (path && !is_valid_path(*path, operands.size()))) return kNotAsAWhole;
  Pricing pricing(operands, peer, target);
  const at::AutoDispatchBelowADInplaceOrView guard;
  const std::optional<Aligned> all = align_all(equation, operands);
  if (!all) return kInvalid;
  evaluate(*all, path.value_or(at::IntArrayRef()), pricing);
  if (pricing.products.empty()) return kNotAsAWhole;
  const Verdict verdict = weigh_on_gpu(
      pricing.stock, [&] { return pricing.ours(); }, static_cast<int>(pricing.products.size()),
      operands[0].scalar_type(), peer, target);
  return verdict.reason == kNoGain ? kNotAsAWhole : verdict;
}

// A program may count on the layouts of torch's gradients.
struct StandingIn : Steps {
  Tensor contract(const Factors& f) override {
    if (!any_tensor(is_differentiated, f.x, f.y)) return Steps::contract(f);
    return record_contraction(f.x, f.y, {f.dx(), f.dy(), f.result()}, /*exact=*/false);
  }
};

// These two are for torch.compile. The operands are meta tensors of the sizes that it expects, and stand for ones on
// `device`.
std::tuple<bool, std::string> decide_compiled_einsum(std::string_view equation, at::TensorList operands,
                                                     at::Device device) {
  if (!are_alike(operands) || !can_run_on(device)) return {false, kNoGain};
  const std::vector<int64_t> path = default_path(equation, operands);
  const Verdict verdict = weigh(equation, operands, path.empty() ? at::OptionalIntArrayRef() : at::IntArrayRef(path),
                                Peer::inductor, target_for(device, operands[0].scalar_type()));
  return {verdict.taken, verdict.reason};
}

// Inductor's kernel loads both factors of every term, and so does about this many terms a microsecond on an H100.
constexpr double kFusedTerms = 2e6;

std::tuple<bool, std::string> decide_compiled_sum(const Tensor& x, const Tensor& y, at::IntArrayRef dim,
                                                  at::Device device) {
  using namespace strided::gemm;
  const auto sizes = broadcast_sizes(x.sym_sizes(), y.sym_sizes());
  if (!sizes || x.dim() != y.dim() || !are_alike({x, y}) || !can_run_on(device)) return {false, kNoGain};
  strided::Target target = target_for(device, x.scalar_type());
  target.tf32 = false;
  const Dims dims("_decide_compiled_sum", dim, *sizes, /*keepdim=*/true);
  Pricing pricing({x, y}, Peer::inductor, target);
  const at::AutoDispatchBelowADInplaceOrView guard;
  const Tensor out = contract_pair(
      x, y, [&](int64_t place) { return !dims.has(place); }, pricing);
  if (!target.cuda || !target.split_k || pricing.products.empty()) return {false, kNoGain};
  // The matrices are copied into BLAS's order, so it costs no more than that call and the pass that Inductor could
  // otherwise have fused away.
  const auto calls = static_cast<double>(pricing.products.size());
  const double pass = stream_cost(static_cast<double>(x.nbytes() + y.nbytes() + out.nbytes()), target);
  const double terms = static_cast<double>((dims.outputs() * dims.length()).expect_int());
  const double fused = calls * std::max(pass, terms / kFusedTerms * slowness(target));
  const bool wins = beats(pricing.stock.microseconds + calls * pass, fused, Peer::inductor);
  return {wins, wins ? "it is a matrix product" : kNoGain};
}

}  // namespace

Verdict decide_einsum(Arguments a) {
  thread_local Memo<Verdict> verdicts;
  const std::vector<Tensor> operands = a[1].toTensorVector();
  // There torch casts the operands of each product, and not those of the call.
  if (operands[0].is_cpu() && at::autocast::is_autocast_enabled(at::kCPU)) return kNotAsAWhole;
  const strided::Target target = target_for(operands[0]);
  const std::vector<int64_t> path = a[2].isNone() ? std::vector<int64_t>() : a[2].toIntVector();
  verdicts.at(target).with(a[0].toStringRef()).with(path).with({a[2].isNone()});
  for (const Tensor& t : operands) {
    verdicts.with({int64_t(t.scalar_type()), alignment(t), t.is_conj(), is_differentiated(t)})
        .with(t.sizes())
        .with(t.strides());
  }
  return verdicts.get([&] {
    return weigh(a[0].toStringView(), operands, a[2].isNone() ? at::OptionalIntArrayRef() : at::IntArrayRef(path),
                 Peer::eager, target);
  });
}

void run_einsum(torch::jit::Stack& stack) {
  const std::optional<Aligned> all = align_all(stack[0].toStringView(), stack[1].toTensorVector());
  TORCH_INTERNAL_ASSERT(all);
  StandingIn steps;
  stack = {evaluate(*all, stack[2].isNone() ? std::vector<int64_t>() : stack[2].toIntVector(), steps)};
}

TORCH_LIBRARY_FRAGMENT(torchops, library) {
  define_query(library, "_decide_compiled_einsum", "(str equation, Tensor[] operands, Device device) -> (bool, str)",
               TORCH_FN(decide_compiled_einsum));
  define_query(library, "_decide_compiled_sum", "(Tensor x, Tensor y, int[] dim, Device device) -> (bool, str)",
               TORCH_FN(decide_compiled_sum));
}

}  // namespace torchops::override
