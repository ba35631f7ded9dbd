#include "ops/override/rules.h"

#include <ATen/EmptyTensor.h>
#include <ATen/TensorSubclassLikeUtils.h>

#include "ops/products/product.h"

namespace torchops::override {
namespace {

using torch::jit::Stack;

constexpr Verdict kNothingToGain{false, "nothing to gain"};
constexpr Verdict kInvalid{false, "torch will refuse it"};

// Whether torch would expand an operand. It folds by itself only a batch of rows that already is one matrix.
bool is_broadcast(const Matrices& left, const Matrices& right) {
  strided::Axes<1> rows;
  bool broadcast = false;
  for (int64_t back = 1; back <= std::max(left.batch_rank(), right.batch_rank()); ++back) {
    const auto step = [&](const Matrices& t) {
      const int64_t d = t.batch_rank() - back;
      return d >= 0 && t.tensor.size(d) > 1 ? t.tensor.stride(d) : 0;
    };
    broadcast |= (step(left) == 0) != (step(right) == 0);
    if (step(left) != 0) rows.push_back({left.tensor.size(left.batch_rank() - back), {step(left)}});
  }
  if (!broadcast || right.batch_rank() > 0) return broadcast;
  rows.insert(rows.begin(), {left.tensor.size(left.row_dim), {left.tensor.stride(left.row_dim)}});
  rows.erase(std::remove_if(rows.begin(), rows.end(), [](const auto& axis) { return axis.size == 1; }), rows.end());
  return strided::project(rows, 0).size() > 1;
}

Verdict decide_product(const Form& form, const Tensor& x, const Tensor& y, const OptionalTensor& addend = {}) {
  SizeVector sizes;
  try {
    sizes = product_sizes(form, x, y, addend);
  } catch (const c10::Error&) {
    return kInvalid;
  }
  const Matrices left = left_of(x, "x", false);
  const Matrices right = right_of(y, "y", form.transpose_y);
  if (is_broadcast(left, right)) return {true, "an operand is broadcast"};
  if (x.is_cpu()) return kNothingToGain;

  const Tensor out = at::detail::empty_meta(c10::asIntArrayRefUnchecked(sizes), x.scalar_type());
  const strided::gemm::Plan& plan = plan_of(left, right, result_of(out, "out", x.dim(), y.dim()));
  if (plan.route == strided::gemm::Route::reference) return kNothingToGain;
  if (plan.route != strided::gemm::Route::blas) return {true, "one of our kernels suits it"};
  if (plan.core.batch.size() > 1 || !plan.calls.empty()) return {true, "torch would copy the batch"};
  // Torch would copy an operand that BLAS cannot address too, but it does not align a result.
  if (plan.packed[strided::gemm::C] || plan.partials != 0 || (plan.packed[0] && plan.packed[1]))
    return {true, "its layout slows cuBLAS"};
  return kNothingToGain;
}

Verdict decide_matmul(Arguments a) { return decide_product({"matmul"}, a[0].toTensor(), a[1].toTensor()); }

template <int kRank>
Verdict decide_fixed_rank(Arguments a) {
  const Tensor& x = a[0].toTensor();
  const Tensor& y = a[1].toTensor();
  const bool valid = x.dim() == kRank && y.dim() == kRank && (kRank == 2 || x.size(0) == y.size(0));
  return valid ? decide_matmul(a) : kInvalid;
}

Verdict decide_addmm(Arguments a) {
  if (a[1].toTensor().dim() != 2 || a[2].toTensor().dim() != 2) return kInvalid;
  return decide_product({"addmm", false, false, a[3].toScalar(), a[4].toScalar()}, a[1].toTensor(), a[2].toTensor(),
                        a[0].toTensor());
}

Verdict decide_linear(Arguments a) {
  if (a[1].toTensor().dim() > 2) return kInvalid;
  return decide_product({"linear", false, true}, a[0].toTensor(), a[1].toTensor(), a[2].toOptional<Tensor>());
}

// Below this many elements a reduction costs only its launches, and ours has no fewer going forward.
constexpr int64_t kLargeReduction = int64_t{1} << 22;

// Torch's forward kernels are at their worst on short rows.
Verdict decide_forward(Arguments a) {
  const Tensor& x = a[0].toTensor();
  if (!x.is_cuda() || x.numel() < kLargeReduction || !x.is_contiguous() || a.size() < 3 || !a[1].isIntList())
    return kNothingToGain;
  int64_t length = 1;
  bool innermost = false;
  for (const int64_t d : a[1].toDimVector()) {
    if (d < -x.dim() || d >= x.dim()) return kInvalid;
    length *= x.size(d);
    innermost |= x.stride(d) == 1 && x.size(d) > 1;
  }
  return innermost && length <= 256 ? Verdict{true, "its rows are short"} : kNothingToGain;
}

Verdict decide_selective(Arguments a) {
  const Tensor& x = a[0].toTensor();
  if (x.is_complex()) return {false, "the dtype is not supported"};
  return is_differentiated(x) ? Verdict{true, "its gradient takes one pass"} : decide_forward(a);
}

Verdict decide_mean(Arguments a) {
  const Tensor& x = a[0].toTensor();
  return is_differentiated(x) && x.numel() >= kLargeReduction ? Verdict{true, "its gradient is a view"}
                                                              : decide_forward(a);
}

Verdict decide_solve(Arguments a) {
  const Tensor& first = a[0].toTensor();
  const Tensor& second = a[1].toTensor();
  const bool valid =
      first.dim() >= 2 && second.dim() >= 2 && first.dtype() == second.dtype() && first.element_size() > 2;
  return valid ? Verdict{true, "solves are always taken"} : kInvalid;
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

void unchanged(Stack& /*stack*/) {}
void add_flags(Stack& stack) { torch::jit::push(stack, false, false); }
void add_axes(Stack& stack) { stack.insert(stack.begin() + 1, {c10::List<int64_t>(), false}); }
void default_axes(Stack& stack) {
  if (stack[1].isNone()) stack[1] = c10::List<int64_t>();
}
// From (a, b, upper, left, unit) and from (b, a, upper, transpose, unit).
void order_linalg(Stack& stack) { stack = {stack[0], stack[1], stack[2], false, stack[4], stack[3]}; }
void order_legacy(Stack& stack) { stack = {stack[1], stack[0], stack[2], stack[3], stack[4], true}; }

}  // namespace

const std::array<Rule, kRuleCount> kRules{{
    {"matmul", "", "matmul", decide_matmul, add_flags},
    {"mm", "", "matmul", decide_fixed_rank<2>, add_flags},
    {"bmm", "", "bmm", decide_fixed_rank<3>, unchanged},
    {"addmm", "", "addmm", decide_addmm, unchanged},
    {"linear", "", "linear", decide_linear, unchanged},
    {"sum", "", "sum", decide_forward, add_axes},
    {"sum", "dim_IntList", "sum", decide_forward, default_axes},
    {"mean", "", "mean", decide_mean, add_axes},
    {"mean", "dim", "mean", decide_mean, default_axes},
    {"nansum", "", "nansum", decide_selective, default_axes},
    {"amax", "", "amax", decide_selective, unchanged},
    {"amin", "", "amin", decide_selective, unchanged},
    {"max", "", "max", decide_selective, add_axes},
    {"min", "", "min", decide_selective, add_axes},
    {"linalg_solve_triangular", "", "triangular_solve", decide_solve, order_linalg},
    {"triangular_solve", "", "triangular_solve", decide_solve, order_legacy},
}};

bool is_differentiated(const Tensor& t) {
  return needs_graph(t) && !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutogradFunctionality);
}

Verdict judge(const Rule& rule, Arguments arguments) {
  const at::Device device = arguments[0].toTensor().device();
  for (const c10::IValue& argument : arguments) {
    if (!argument.isTensor()) continue;
    const Tensor& t = argument.toTensor();
    if (!t.defined()) return kInvalid;
    if (at::isTensorSubclassLike(t) || t.is_nested() || t.layout() != at::kStrided || t._is_zerotensor()) {
      return {false, "a tensor is traced, sparse, nested or a subclass"};
    }
    if (has_names(t, 0)) return {false, "a tensor has named axes"};
    if (is_transformed(t)) return {false, "torch.func or forward AD is active"};
    if (!is_blas_type(t.scalar_type())) return {false, "the dtype is not supported"};
    if (t.device() != device) return kInvalid;
    if (t.numel() == 0) return {false, "a tensor is empty"};
  }
  return rule.decide(arguments);
}

}  // namespace torchops::override
