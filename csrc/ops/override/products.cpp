#include "ops/override/products.h"

#include "ops/support/memo.h"
#include "ops/support/planning.h"

namespace torchops::override {
namespace {

constexpr Verdict kBroadcast{true, "an operand is broadcast"};

// We must win by more than the estimates' usual error, and by more microseconds than our call costs the host beyond
// the peer's. A compiled graph calls us through Python, and cannot choose our operands' layouts.
struct Margin {
  double share, microseconds;
};
constexpr Margin kMargins[] = {{0.9, 2}, {0.8, 20}};

// Planning a new shape takes the host hundreds of microseconds, so a call that stock finishes within these is not
// weighed: any that is bound by its launch, and a plain matrix product, on which cuBLAS is seldom far behind.
constexpr double kLaunchBound = 6, kPlainBound = 25;

// cuBLAS streams a matrix past a vector faster than the estimates give it credit for.
constexpr double kVectorShare = 0.75;

Verdict weigh(const Job& job, const Form& form, Peer peer, const strided::Target& target) {
  const StockPrice stock = price_stock(job, peer, target);
  // The CPU's BLAS calls are ATen's own, so only its copies can be saved.
  if (!target.cuda) {
    const Lowering lowering = stock_lowering(job.left, job.right);
    const bool folds = lowering == Lowering::folds_left || lowering == Lowering::folds_right;
    return stock.expands || (folds && stock.copies) ? kBroadcast : kNothingToGain;
  }
  return weigh_on_gpu(
      stock, [&] { return price_ours(job, form, target); }, 1 + int{job.wants_dx} + int{job.wants_dy},
      job.left.tensor.scalar_type(), peer, target);
}

bool is_valid(const Form& form, const Tensor& x, const Tensor& y, const OptionalTensor& addend) {
  try {
    product_sizes(form, x, y, addend);
    return true;
  } catch (const c10::Error&) {
    return false;
  }
}

// For torch.compile. The operands are meta tensors of the sizes that it expects, and stand for ones on `device`.
std::tuple<bool, std::string> decide_compiled(const Tensor& x, const Tensor& y, bool transpose_y, at::Device device) {
  const Form form{"_decide_compiled", false, transpose_y};
  Verdict verdict = kInvalid;
  if (x.numel() == 0 || y.numel() == 0 || !is_blas_type(x.scalar_type()) || !can_run_on(device)) {
    verdict = kNothingToGain;
  } else if (is_valid(form, x, y, {})) {
    const Job job{left_of(x, "x", false), right_of(y, "y", transpose_y), x.requires_grad(), y.requires_grad()};
    verdict = weigh(job, form, Peer::inductor, target_for(device, x.scalar_type()));
  }
  return {verdict.taken, verdict.reason};
}

}  // namespace

bool beats(double ours, double theirs, Peer peer) {
  const Margin margin = kMargins[static_cast<int>(peer)];
  return ours <= std::min(margin.share * theirs, theirs - margin.microseconds);
}

Verdict weigh_on_gpu(const StockPrice& stock, c10::function_ref<double()> ours, int calls, at::ScalarType type,
                     Peer peer, const strided::Target& target) {
  // The flag is set to get the same bits at every batch size, and another kernel would give other ones.
  if (!target.split_k) return {false, "split-K is forbidden"};
  // Inductor's calls are repaired as it makes them, at the sizes that they then have.
  if (stock.faulty && peer == Peer::eager) return {true, kRepairs};
  // It pads them for free where it can, and what it misses is taken at the kernel level.
  if (peer == Peer::inductor && stock.large && !stock.aligned && !stock.batched && at::isReducedFloatingType(type))
    return {false, "Inductor aligns large matrices itself"};
  const double bound = stock.aligned && !stock.batched ? kPlainBound : kLaunchBound;
  if (!stock.copies && ((stock.large && stock.aligned) || stock.microseconds < calls * bound)) return kNothingToGain;
  const double microseconds = ours();
  if (!beats(microseconds, stock.microseconds, peer)) return kNothingToGain;
  if (stock.has_vector && !stock.copies && microseconds > kVectorShare * stock.microseconds) return kNothingToGain;
  return stock.expands ? kBroadcast : Verdict{true, stock.copies ? "torch would copy it" : "cuBLAS is slow on it"};
}

Verdict decide_product(const Form& form, const Tensor& x, const Tensor& y, const OptionalTensor& addend) {
  thread_local Memo<Verdict> verdicts;
  const strided::Target target = target_for(x);
  const Job job{left_of(x, "x", false), right_of(y, "y", form.transpose_y), is_differentiated(x),
                is_differentiated(y),   addend.value_or(Tensor()),          addend && is_differentiated(*addend)};
  const bool complex_scale = form.alpha.isComplex() || form.beta.isComplex();
  verdicts.at(target).with({form.transpose_y, complex_scale, job.wants_dx, job.wants_dy, job.wants_addend,
                            to_complex(form.beta) == 0.0, to_complex(form.beta) == 1.0});
  for (const Tensor* t : {&x, &y, addend ? &*addend : nullptr}) {
    if (t == nullptr) continue;
    verdicts.with({int64_t(t->scalar_type()), alignment(*t), t->is_conj(), t->requires_grad()})
        .with(t->sizes())
        .with(t->strides());
  }
  return verdicts.get([&] {
    return is_valid(form, x, y, addend) && (x.is_complex() || !complex_scale) ? weigh(job, form, Peer::eager, target)
                                                                              : kInvalid;
  });
}

TORCH_LIBRARY_FRAGMENT(torchops, library) {
  define_query(library, "_decide_compiled", "(Tensor x, Tensor y, bool transpose_y, Device device) -> (bool, str)",
               TORCH_FN(decide_compiled));
  library.def("_can_run_on(Device device) -> bool", can_run_on);
}

}  // namespace torchops::override
