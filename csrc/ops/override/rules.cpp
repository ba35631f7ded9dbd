#include "ops/override/rules.h"

#include <ATen/OpMathType.h>
#include <ATen/SavedTensorHooks.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/native/Resize.h>

#include "ops/override/products.h"
#include "ops/override/solves.h"
#include "ops/reductions/records.h"
#include "ops/support/planning.h"

namespace torchops::override {
namespace {

using torch::jit::Stack;

constexpr char kSum[] = "sum", kMean[] = "mean", kNansum[] = "nansum", kAmax[] = "amax", kAmin[] = "amin",
               kMax[] = "max", kMin[] = "min", kIndexedMax[] = "max_with_indices", kIndexedMin[] = "min_with_indices",
               kLogSumExp[] = "logsumexp", kCholesky[] = "cholesky_ex", kCholeskySolve[] = "cholesky_solve",
               kInverse[] = "inv_ex", kSolve[] = "solve_ex";

// Products.

Tensor stand_in(Form form, const Tensor& x, const Tensor& y, const OptionalTensor& addend) {
  form.stands_in = true;
  const auto forward = [&] {
    const at::AutoDispatchBelowADInplaceOrView guard;
    return product_kernel(form, x, y, addend);
  };
  const bool recorded = any_tensor(is_differentiated, x, y, addend);
  return recorded ? record_product(form, x, y, addend, forward) : forward();
}

Verdict decide_matmul(Arguments a) { return decide_product({"matmul"}, a[0].toTensor(), a[1].toTensor(), {}); }
void run_matmul(Stack& stack) { stack = {stand_in({"matmul"}, stack[0].toTensor(), stack[1].toTensor(), {})}; }

Verdict decide_linear(Arguments a) {
  const OptionalTensor bias = a[2].toOptional<Tensor>();
  if (a[1].toTensor().dim() > 2) return kInvalid;
  // Torch adds other biases by rules that depend on the operands' layouts.
  if (bias && (bias->dim() != 1 || a[1].toTensor().dim() != 2)) return {false, "the bias is not a row"};
  return decide_product({"linear", false, true}, a[0].toTensor(), a[1].toTensor(), bias);
}
void run_linear(Stack& stack) {
  stack = {stand_in({"linear", false, true}, stack[0].toTensor(), stack[1].toTensor(), stack[2].toOptional<Tensor>())};
}

// The arguments of mm and its kin: (x, y) or (addend, x, y, beta, alpha), and then `out` if there is one.
struct BlasCall {
  explicit BlasCall(Arguments a) : x(a[a.size() > 3 ? 1 : 0].toTensor()), y(a[a.size() > 3 ? 2 : 1].toTensor()) {
    if (a.size() <= 3) return;
    addend = a[0].toTensor();
    form.beta = a[3].toScalar();
    form.alpha = a[4].toScalar();
  }

  const Tensor &x, &y;
  OptionalTensor addend;
  Form form{x.dim() == 3 ? "bmm" : "addmm"};
};

// Where the result goes.
enum class Result : uint8_t { fresh, out, in_place };

template <Result kResult>
const Tensor& destination(Arguments a) {
  return (kResult == Result::out ? a.back() : a.front()).toTensor();
}

// Whether our kernels can write the result where it has to go, as they would a fresh one.
bool is_writable(const BlasCall& c, const Tensor& out) {
  const bool shared = out.is_alias_of(c.x) || out.is_alias_of(c.y) ||
                      (c.addend && !out.is_same(*c.addend) && out.is_alias_of(*c.addend));
  return !shared && out.is_non_overlapping_and_dense() && alignment(out) == strided::kVectorBytes && !out.is_conj() &&
         !out.is_neg();
}

template <int kLeftRank, int kRightRank, Result kResult = Result::fresh>
Verdict decide_blas(Arguments a) {
  const BlasCall c(a);
  if (c.x.dim() != kLeftRank || c.y.dim() != kRightRank || (kLeftRank == 3 && c.x.size(0) != c.y.size(0)))
    return kInvalid;
  const Verdict verdict = decide_product(c.form, c.x, c.y, c.addend);
  if (!verdict.taken || kResult == Result::fresh) return verdict;
  const Tensor& out = destination<kResult>(a);
  const bool fits = kResult == Result::out || out.sym_sizes() == Sizes(product_sizes(c.form, c.x, c.y, {}));
  if (!fits || out.dtype() != c.x.dtype()) return kInvalid;
  return verdict.reason == kRepairs || is_writable(c, out) ? verdict : kNothingToGain;
}

template <Result kResult>
void run_blas(Stack& stack) {
  const BlasCall c(stack);
  Tensor out;
  if (kResult == Result::fresh) {
    out = stand_in(c.form, c.x, c.y, c.addend);
  } else {
    out = destination<kResult>(stack);
    at::native::resize_output_symint(out, product_sizes(c.form, c.x, c.y, {}));
    is_writable(c, out) ? write_product(c.form, c.x, c.y, c.addend, out)
                        : void(out.copy_(product_kernel(c.form, c.x, c.y, c.addend)));
  }
  stack = {std::move(out)};
}

template <int kLeftRank, int kRightRank, Result kResult>
constexpr Rule kernel_of(const char* name, const char* op, const char* overload) {
  return {name, op, overload, Keys::cuda, decide_blas<kLeftRank, kRightRank, kResult>, run_blas<kResult>};
}

// Reductions. Their arguments are x, then dim and keepdim, then dtype, with either of the last two parts left out.

// Below this many elements a reduction costs only its launches, and ours has no fewer going forward.
constexpr int64_t kLargeReduction = int64_t{1} << 21;

bool has_axes(Arguments a) { return a.size() >= 3; }

// Whether it is a call that our kernels take whole. Torch has its own messages for the rest.
bool suits_kernels(Arguments a) {
  const Tensor& x = a[0].toTensor();
  const bool converts = a.size() % 2 == 0 && !a.back().isNone() && a.back().toScalarType() != x.scalar_type() &&
                        a.back().toScalarType() != at::toOpMathType(x.scalar_type());
  if (converts || x.dim() > strided::kMaxRank) return false;
  if (!has_axes(a) || a[1].isNone()) return true;
  const int64_t rank = std::max<int64_t>(x.dim(), 1);
  std::bitset<strided::kMaxRank> seen;
  for (const int64_t d : a[1].toDimVector()) {
    if (d < -rank || d >= rank || seen[(d + rank) % rank]) return false;
    seen.set((d + rank) % rank);
  }
  return true;
}

Verdict decide_sum(Arguments a) {
  const Tensor& x = a[0].toTensor();
  const bool gains =
      x.numel() >= kLargeReduction && !x.is_conj() && !x.is_neg() && target_for(x).cuda && suits_kernels(a);
  return gains ? Verdict{true, "it is large"} : kNothingToGain;
}

Verdict decide_nansum(Arguments a) {
  const Tensor& x = a[0].toTensor();
  if (x.is_complex()) return {false, "the dtype is not supported"};
  return is_differentiated(x) && suits_kernels(a) ? Verdict{true, "its gradient takes one pass"} : decide_sum(a);
}

// Going forward alone, torch's kernels match ours except on short rows.
Verdict decide_extremum(Arguments a) {
  const Tensor& x = a[0].toTensor();
  const Verdict verdict = decide_nansum(a);
  if (!verdict.taken || is_differentiated(x)) return verdict;
  if (!x.is_contiguous() || !has_axes(a)) return kNothingToGain;
  int64_t length = 1;
  bool innermost = false;
  for (const int64_t d : a[1].toDimVector()) {
    length *= x.size(d);
    innermost |= x.stride(d) == 1 && x.size(d) > 1;
  }
  return innermost && length <= 256 ? Verdict{true, "its rows are short"} : kNothingToGain;
}

Verdict decide_indexed(Arguments a) {
  const Tensor& x = a[0].toTensor();
  if (x.is_complex()) return kInvalid;
  return decide_sum({a[0], c10::List<int64_t>({a[1].toInt()}), a[2]});
}

// Torch takes seven launches for it, and three more for its gradient.
Verdict decide_logsumexp(Arguments a) {
  const Tensor& x = a[0].toTensor();
  if (x.is_complex()) return {false, "the dtype is not supported"};
  if (a[1].toIntList().empty() || !suits_kernels(a)) return kInvalid;
  return target_for(x).cuda ? Verdict{true, "it takes one pass"} : kNothingToGain;
}

template <const char* kName>
void run_reduction(Stack& stack) {
  if (!has_axes(stack)) stack.insert(stack.begin() + 1, {c10::IValue(), false});
  if (stack[1].isNone()) stack[1] = c10::List<int64_t>();
  call_ours<kName>(stack);
}

// Newer versions of torch have no named tensors.
template <class T>
auto has_names(const T& t, int /*preferred*/) -> decltype(t.has_names()) {
  return t.has_names();
}
template <class T>
bool has_names(const T& /*t*/, int64_t /*fallback*/) {
  return false;
}

bool is_plain(const Tensor& t) {
  // `explain` stands meta tensors in for plain ones.
  const c10::DispatchKeySet keys =
      t.is_meta() ? t.key_set().remove_backend(c10::BackendComponent::MetaBit) : t.key_set();
  return (keys & at::kTensorSubclassLike).empty() && !t.is_nested() && t.layout() == at::kStrided &&
         !t._is_zerotensor() && !t.unsafeGetTensorImpl()->has_symbolic_sizes_strides();
}

}  // namespace

const std::array<Rule, kRuleCount> kRules{{
    {"matmul", "matmul", "", Keys::composite, decide_matmul, run_matmul},
    {"linear", "linear", "", Keys::composite, decide_linear, run_linear},
    {"mm", "mm", "", Keys::both, decide_blas<2, 2>, run_blas<Result::fresh>},
    {"bmm", "bmm", "", Keys::both, decide_blas<3, 3>, run_blas<Result::fresh>},
    {"addmm", "addmm", "", Keys::both, decide_blas<2, 2>, run_blas<Result::fresh>},
    {"baddbmm", "baddbmm", "", Keys::both, decide_blas<3, 3>, run_blas<Result::fresh>},
    {"einsum", "einsum", "", Keys::composite, decide_einsum, run_einsum},
    // Inductor calls the `out` forms, and mv comes to addmv_.
    kernel_of<2, 2, Result::out>("mm", "mm", "out"),
    kernel_of<3, 3, Result::out>("bmm", "bmm", "out"),
    kernel_of<2, 2, Result::out>("addmm", "addmm", "out"),
    kernel_of<2, 2, Result::in_place>("addmm", "addmm_", ""),
    kernel_of<3, 3, Result::out>("baddbmm", "baddbmm", "out"),
    kernel_of<3, 3, Result::in_place>("baddbmm", "baddbmm_", ""),
    kernel_of<2, 1, Result::fresh>("addmm", "addmv", ""),
    kernel_of<2, 1, Result::in_place>("addmm", "addmv_", ""),
    {"sum", "sum", "", Keys::autograd, decide_sum, run_reduction<kSum>},
    {"sum", "sum", "dim_IntList", Keys::both, decide_sum, run_reduction<kSum>},
    {"mean", "mean", "", Keys::autograd, decide_sum, run_reduction<kMean>},
    {"mean", "mean", "dim", Keys::both, decide_sum, run_reduction<kMean>},
    {"nansum", "nansum", "", Keys::both, decide_nansum, run_reduction<kNansum>},
    {"amax", "amax", "", Keys::both, decide_extremum, run_reduction<kAmax>},
    {"amin", "amin", "", Keys::both, decide_extremum, run_reduction<kAmin>},
    {"max", "max", "", Keys::both, decide_extremum, run_reduction<kMax>},
    {"min", "min", "", Keys::both, decide_extremum, run_reduction<kMin>},
    {"max", "max", "dim", Keys::both, decide_indexed, call_ours<kIndexedMax>},
    {"min", "min", "dim", Keys::both, decide_indexed, call_ours<kIndexedMin>},
    {"logsumexp", "logsumexp", "", Keys::autograd, decide_logsumexp, call_ours<kLogSumExp>},
    {"solve_triangular", "linalg_solve_triangular", "", Keys::both, decide_solve_triangular, run_solve_triangular},
    {"triangular_solve", "triangular_solve", "", Keys::both, decide_triangular_solve, run_triangular_solve},
    // The forms that raise call these.
    {"cholesky", "linalg_cholesky_ex", "", Keys::both, decide_cholesky, call_ours<kCholesky>},
    {"cholesky_solve", "cholesky_solve", "", Keys::autograd, decide_cholesky_solve, call_ours<kCholeskySolve>},
    {"cholesky_solve", "_cholesky_solve_helper", "", Keys::cuda, decide_cholesky_solve, call_ours<kCholeskySolve>},
    {"inv", "linalg_inv_ex", "", Keys::both, decide_inverse, call_ours<kInverse>},
    {"solve", "linalg_solve_ex", "", Keys::composite, decide_solve, call_ours<kSolve>},
}};

bool is_differentiated(const Tensor& t) {
  return needs_graph(t) && !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutogradFunctionality);
}

const char* obstacle(Level level, Arguments arguments) {
  const bool graph = level == Level::graph;
  if (graph && c10::impl::dispatch_mode_enabled()) return "a dispatch mode is active";
  c10::SmallVector<std::reference_wrapper<const Tensor>, 4> tensors;
  for (const c10::IValue& argument : arguments) {
    if (argument.isTensor()) tensors.emplace_back(argument.toTensor());
    if (!argument.isTensorList()) continue;
    for (const c10::IValue& item : argument.toListRef()) tensors.emplace_back(item.toTensor());
  }
  if (tensors.empty()) return kInvalid.reason;
  const Tensor& first = tensors.front();
  bool recorded = false;
  bool unwatched = false;
  for (const Tensor& t : tensors) {
    if (!t.defined()) return kInvalid.reason;
    if (!is_plain(t)) return "a tensor is traced, sparse, nested or a subclass";
    if (has_names(t, 0)) return "a tensor has named axes";
    if (graph && is_transformed(t)) return "torch.func or forward AD is active";
    if (!is_blas_type(t.scalar_type())) return "the dtype is not supported";
    if (t.device() != first.device()) return kInvalid.reason;
    // An `out` that has yet to be resized comes after the scalars or the two operands.
    const bool is_out =
        !graph && &t == &tensors.back().get() && arguments.back().isTensor() && arguments.size() % 3 == 0;
    if (t.numel() == 0 && !is_out) return "a tensor is empty";
    recorded |= graph && is_differentiated(t);
    unwatched |= t.is_inference() || (t.is_cpu() && !t.storage().resizable());
  }
  // Checkpointing pairs the tensors of a forward and of its recomputation, whichever side of the switch each is on.
  if (recorded && at::SavedTensorDefaultHooks::get_hooks(/*ignore_is_tracing=*/true))
    return "saved-tensor hooks are active";
  // Torch may save a copy where we would save the tensor, whose version counter would not show a write by NumPy.
  if (recorded && unwatched) return "a tensor is borrowed or from inference mode";
  return can_run_on(first.device()) ? nullptr : "torchops has no kernels for the device";
}

}  // namespace torchops::override
