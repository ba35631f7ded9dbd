// inv, inv_ex and their gradient.
#include <ATen/ops/empty.h>
#include <ATen/ops/eye.h>
#include <ATen/ops/linalg_inv_ex.h>

#include "ops/linalg/factor.h"
#include "ops/products/product.h"
#include "strided/linalg/small/routines/solve.h"

namespace torchops {
namespace {

// -out^H g out^H.
struct InverseGrad : Operator {
  static constexpr const char* name = "inv_grad";
  static constexpr const char* schema = "(Tensor out, Tensor out_grad) -> Tensor";

  static Tensor kernel(const Tensor& out, const Tensor& g) {
    check_square_result(name, out, g);
    Tensor da = at::empty_symint(out.sym_sizes(), out.options());
    if (!needs_plan(da)) return da;
    // Larger products are the tensor cores' work.
    constexpr int64_t kMostFusedOrder = 64;
    using R = small::InverseGrad;
    if (out.size(-1) <= kMostFusedOrder && SmallJob(routine_of<R>(), {{R::X, out}, {R::G, g}, {R::DA, da}}).run("da"))
      return da;
    const FullPrecision guard;
    const Tensor half = torchops::matmul(g, out.mH());
    contract(Matrices::of(out, "out").adjoint(), Matrices::of(half, "out_grad"), Matrices::of(da, "da"), {.alpha = -1});
    return da;
  }

  static Tensor stock(const Tensor& out, const Tensor& g) {
    check_square_result(name, out, g);
    const FullPrecision guard;
    return torchops::matmul(out.mH(), torchops::matmul(g, out.mH())).neg();
  }
};

// Where a matrix and its inverse do not fit in a block together, several blocks each solve for some of the columns.
bool invert(const Tensor& a, const Tensor& out, const Tensor& info) {
  using R = small::Inverse;
  using S = small::Solve;
  if (SmallJob(routine_of<R>(), {{R::A, a}, {R::X, out}, {R::Info, info}}).run("out")) return true;
  const auto solving = [&](const Tensor& b) {
    return SmallJob(routine_of<S>(), {{S::A, a}, {S::B, b}, {S::X, out}, {S::Info, info}});
  };
  const SmallJob trial = solving(out);
  return (trial.has_kernel() ? solving(at::eye(a.size(-1), a.options())) : trial).run_or_record("out");
}

struct InverseEx : OnMatrices {
  static constexpr const char* name = "inv_ex";
  static constexpr const char* schema = "(Tensor a, *, bool check_errors=False) -> (Tensor inverse, Tensor info)";
  static constexpr Autocast autocast = Autocast::float32_on_cpu;

  static Pair kernel(const Tensor& a, bool check_errors) {
    check_square(name, "a", a);
    Tensor info = info_for(a);
    Tensor out = empty_by_columns(a.sym_sizes(), a.options());
    if (!needs_plan(out)) return {out, info};
    if (!invert(a, out, info)) at::linalg_inv_ex_out(out, info, a);
    if (check_errors && !a.is_meta()) check_info(info, "linalg.inv_ex");
    return {out, info};
  }

  static Pair stock(const Tensor& a, bool check_errors) { return at::linalg_inv_ex(a, check_errors); }

  static auto saved(const Pair& results, const Tensor& /*a*/, bool /*check_errors*/) {
    return std::tuple(std::get<0>(results));
  }
  static Tensor backward(const Backprop& back, const Tensor& out) { return call<InverseGrad>(out, back[0]); }

  static Tensor tangent(const Tangents& d, const Pair& results, const Tensor& /*a*/, bool /*check_errors*/) {
    return call<InverseGrad>(std::get<0>(results).mH(), d[0]);
  }

  static Verdict verdict(CallSite& site, const Tensor& a, bool /*check_errors*/) {
    const Verdict verdict = system_verdict(site, a, a, /*left=*/true);
    return !verdict.is_taken() || has_small_kernel(site, routine_of<small::Solve>(), a, a) ? verdict : kNoKernel;
  }
  // linalg.inv and torch.inverse call it.
  static std::vector<Rule> replaces() { return {rule<InverseEx>("inv", "linalg_inv_ex", Keys::both)}; }
};

struct Inverse : Operator {
  static constexpr const char* name = "inv";
  static constexpr const char* schema = "(Tensor a) -> Tensor";
  static constexpr Autograd autograd = Autograd::decomposed;

  static Tensor kernel(const Tensor& a) {
    const auto [out, info] = call<InverseEx>(a, false);
    check_info(info, "linalg.inv");
    return out;
  }

  static Verdict verdict(CallSite& site, const Tensor& a) { return InverseEx::verdict(site, a, false); }
};

}  // namespace

Tensor inverse_of(const Tensor& a) { return std::get<0>(call<InverseEx>(a, false)); }

TORCH_LIBRARY_FRAGMENT(torchops, library) { define<InverseEx, Inverse, InverseGrad>(library); }

}  // namespace torchops
