// cholesky, cholesky_ex and their gradient.
#include "strided/linalg/small/routines/cholesky.h"

#include <ATen/ops/linalg_cholesky_ex.h>
#include <ATen/ops/where.h>

#include "ops/linalg/factor.h"
#include "ops/linalg/substitute.h"
#include "ops/products/product.h"
#include "ops/support/copy.h"
#include "strided/linalg/factor/schedule.h"

namespace torchops {
namespace {

using strided::factor::Operation;

// The parts of a batch of matrices that a step works on. `whole` is its diagonal block, and the rest are the quarters.
struct Blocks {
  Blocks(const Tensor& t, const strided::factor::Step& step)
      : whole(step.end - step.begin == t.size(-1) ? t
                                                  : t.slice(-2, step.begin, step.end).slice(-1, step.begin, step.end)) {
    if (step.action != strided::factor::Action::panel) return;
    const auto quarter = [&](bool lower, bool right) {
      const auto half = [&](const Tensor& part, int64_t dim, bool second) {
        return second ? part.slice(dim, step.middle - step.begin) : part.slice(dim, 0, step.middle - step.begin);
      };
      return half(half(whole, -2, lower), -1, right);
    };
    first = quarter(false, false), beside = quarter(false, true), below = quarter(true, false),
    last = quarter(true, true);
  }

  Tensor whole, first, beside, below, last;
};

strided::factor::Problem cholesky_problem(Operation operation, const Tensor& a) {
  return {operation, engine_type(a.scalar_type()).value(), a.numel() / (a.size(-1) * a.size(-1)), a.size(-1)};
}

// Calls visit(step, name) for each step. `name` is that of the result, or of a block of it.
template <class Visit>
void for_each_step(Operation operation, const Tensor& a, const std::string& result, Visit visit) {
  const FullPrecision guard;
  merging_repeats([&] {
    const std::string block = result + " block";
    const std::vector<strided::factor::Step> steps =
        make_schedule(cholesky_problem(operation, a), native_target_for(a));
    for (const auto& step : steps) visit(step, &step == steps.data() ? result : block);
  });
}

// For a diagonal block that has no kernel of its own. A blocked step is followed by those that compute it.
void issue_block(const strided::factor::Step& step, const Tensor& block, const std::string& name,
                 c10::function_ref<void()> vendor) {
  const auto describe = [&] {
    const int64_t n = block.size(-1);
    return step_on({.m = block, .x = block}, name,
                   {step.route->name, c10::str("batch=", block.numel() / (n * n), " order=", n)});
  };
  issue(block, describe, [&](Stream /*stream*/) {
    if (step.middle == step.begin) vendor();
  });
}

// ATen's factorisation of a diagonal block. An earlier block's failure stays in info.
void factor_with_aten(const Tensor& a, const Tensor& l, const Tensor& info, int64_t first_row, bool check_nan) {
  auto [block, failed] = at::linalg_cholesky_ex(a);
  if (check_nan) {
    // cuSOLVER may report no failure at a NaN.
    const auto [broken, place] = block.diagonal(0, -2, -1).isnan().max(-1);
    failed = at::where(broken & (failed.eq(0) | place.lt(failed)), place + 1, failed);
  }
  l.copy_(block);
  info.copy_(first_row == 0 ? failed : at::where(info.ne(0) | failed.eq(0), info, failed + first_row));
}

// l l^H = a, for views whose lower triangles count.
void factor_blocks(const Tensor& a, const Tensor& l, const Tensor& info, bool check_nan) {
  using R = small::Cholesky;
  const int nan_option = check_nan ? 0 : small::kPassesNan;
  for_each_step(Operation::cholesky, a, "out", [&](const strided::factor::Step& step, const std::string& name) {
    // Past the first rows, an update has already moved the matrix into the factor's place.
    const Blocks to(l, step);
    const Blocks from = step.begin == 0 ? Blocks(a, step) : to;
    if (step.route == &strided::factor::staged::kRoute) {
      const SmallJob job(
          routine_of<R>(),
          {{R::A, from.whole}, {R::L, to.whole}, {R::Info, info}, {R::EarlierInfo, only_if(step.begin != 0, info)}},
          nan_option | static_cast<int>(step.begin) << small::kFirstRowShift);
      if (job.run(name)) return;
    }
    if (step.action == strided::factor::Action::block)
      return issue_block(step, to.whole, name,
                         [&] { factor_with_aten(from.whole, to.whole, info, step.begin, check_nan); });
    solve_triangular_systems({.m = to.first, .b = from.below.mT(), .x = to.below.mT(), .conj = l.is_complex()},
                             "out panel");
    const Matrices panel = Matrices::of(to.below, "out");
    contract(panel, panel.adjoint(), Matrices::of(to.last, "out update"), {-1, 1, from.last});
    issue(l, [&](Stream /*stream*/) { to.beside.zero_(); });
  });
}

// The gradient of l l^T, from the lower triangle of g, which is l's. They are real.
void differentiate_blocks(const Tensor& l, const Tensor& g, const Tensor& da) {
  using R = small::CholeskyGrad;
  for_each_step(Operation::cholesky_grad, l, "da", [&](const strided::factor::Step& step, const std::string& name) {
    const Blocks factor(l, step);
    const Blocks to(da, step);
    const Blocks from = step.end == l.size(-1) ? Blocks(g, step) : to;
    if (step.action == strided::factor::Action::block) {
      if (step.route == &strided::factor::staged::kRoute &&
          SmallJob(routine_of<R>(), {{R::L, factor.whole}, {R::G, from.whole}, {R::DA, to.whole}}).run(name))
        return;
      issue_block(step, to.whole, name, [] {});
      if (step.middle != step.begin) return;
      const Tensor product = torchops::matmul(factor.whole, from.whole.tril(), /*transpose_x=*/true).tril_();
      issue(da, [&](Stream /*stream*/) { to.whole.copy_(product).add_(product.tril_(-1).mT()).mul_(0.5); });
      for (const Tensor& side : {to.whole, to.whole.mT()})
        solve_triangular_systems({.m = factor.whole.mT(), .b = side, .x = side, .upper = true}, "da solve");
      return;
    }
    const Matrices panel = Matrices::of(factor.below, "out");
    contract(Matrices::of(to.last, "da"), panel, Matrices::of(to.below, "da update"), {-1, 0.5, from.below});
    // The panel is solved into the place of its mirror image, and copied back.
    solve_triangular_systems({.m = factor.first.mT(), .b = to.below.mT(), .x = to.beside, .upper = true}, "da panel");
    issue(da, [&](Stream /*stream*/) { copy_values(to.beside.mT(), to.below); });
    contract(Matrices::of(to.beside, "da"), panel, Matrices::of(to.first, "da update"), {-2, 1, from.first});
  });
}

// The call stays with stock where ATen would factor the matrices for us.
Verdict cholesky_verdict(const CallSite& site, const Tensor& a) {
  const Verdict verdict = system_verdict(site, a, a, /*left=*/true);
  if (!verdict.is_taken()) return verdict;
  if (is_one_lapack_call(site, a)) return kNothingToGain;
  const auto plan =
      select(strided::factor::routes(), cholesky_problem(Operation::cholesky, a), unforced_target(site, a));
  return plan->route == &strided::factor::vendor::kRoute ? kNoKernel : verdict;
}

struct CholeskyGrad : Operator {
  static constexpr const char* name = "cholesky_grad";
  static constexpr const char* schema = "(Tensor out, Tensor out_grad, *, bool upper=False) -> Tensor";

  static Tensor kernel(const Tensor& out, const Tensor& g, bool upper) {
    check_square_result(name, out, g);
    Tensor da = empty_by_columns(out.sym_sizes(), out.options());
    if (!needs_plan(da)) return da;
    // Torch's complex gradient has a skew-Hermitian part, which the blocked steps would lose.
    if (out.is_complex()) {
      using R = small::CholeskyGrad;
      if (SmallJob(routine_of<R>(), {{R::L, as_lower(out, upper)}, {R::G, as_lower(g, upper)}, {R::DA, da}}).run("da"))
        return da;
      da.reset();
      return with_strides(stock(out, g, upper), strides_by_columns(out.sym_sizes()));
    }
    // It is symmetric, so it is written in the order in which the lower triangle of an upper factor's transpose lies.
    differentiate_blocks(transposed_if(upper, out), transposed_if(upper, g), transposed_if(upper, da));
    return da;
  }

  static Tensor stock(const Tensor& out, const Tensor& g, bool upper) {
    check_square_result(name, out, g);
    const FullPrecision guard;
    const Tensor l = upper ? out.mH() : out;
    const Tensor product = torchops::matmul(l.mH(), upper ? g.mH() : g).tril();
    const Tensor half = torchops::triangular_solve(l.conj(), product.add(product.tril(-1).mH()).mul(0.5), false, true);
    return torchops::triangular_solve(l, half, /*upper=*/false, /*transpose=*/false, /*left=*/false);
  }
};

// Without `check_nan`, a matrix that holds NaN fails only where it does in torch: on the CPU, and on a GPU if it is a
// single lower factor. Otherwise cuSOLVER gives NaN and reports success.
struct CholeskyEx : OnMatrices {
  static constexpr const char* name = "cholesky_ex";
  static constexpr const char* schema =
      "(Tensor a, *, bool upper=False, bool check_errors=False, bool check_nan=True) -> (Tensor L, Tensor info)";
  static constexpr Autocast autocast = Autocast::float32_on_cpu;

  static Pair kernel(const Tensor& a, bool upper, bool check_errors, bool check_nan) {
    check_square(name, "a", a);
    const Tensor info = info_for(a);
    const Tensor out = empty_by_columns(a.sym_sizes(), a.options());
    if (!needs_plan(out)) return {out, info};
    check_nan = check_nan || a.is_cpu() || (info.numel() == 1 && !upper);
    factor_blocks(transposed_if(upper, a), transposed_if(upper, out), info, check_nan);
    if (check_errors && !a.is_meta()) check_info(info, "linalg.cholesky_ex");
    return {out, info};
  }

  static Pair stock(const Tensor& a, bool upper, bool check_errors, bool /*check_nan*/) {
    return at::linalg_cholesky_ex(a, upper, check_errors);
  }

  static auto saved(const Pair& results, const Tensor& /*a*/, bool upper, bool /*check_errors*/, bool /*check_nan*/) {
    return std::tuple(std::get<0>(results), upper);
  }
  static Tensor backward(const Backprop& back, const Tensor& out, bool upper) {
    return call<CholeskyGrad>(out, back[0], upper);
  }

  static Tensor tangent(const Tangents& d, const Pair& results, const Tensor& /*a*/, bool upper, bool /*check_errors*/,
                        bool /*check_nan*/) {
    const FullPrecision guard;
    const Tensor l = as_lower(std::get<0>(results), upper);
    const Tensor half = torchops::triangular_solve(l, as_lower(d[0], upper), false, false);
    const Tensor both = torchops::triangular_solve(l.conj(), half, false, /*transpose=*/true, /*left=*/false);
    return as_lower(torchops::matmul(l, half_triangle(both, /*upper=*/false)), upper);
  }

  static Verdict verdict(CallSite& site, const Tensor& a, bool /*upper*/, bool /*check_errors*/, bool /*check_nan*/) {
    return cholesky_verdict(site, a);
  }
  static auto from_linalg(const Tensor& a, bool upper, bool check_errors) {
    return std::tuple(a, upper, check_errors, false);
  }
  // linalg.cholesky calls it.
  static std::vector<Rule> replaces() {
    return {rule<CholeskyEx, from_linalg>("cholesky", "linalg_cholesky_ex", Keys::both)};
  }
};

struct Cholesky : Operator {
  static constexpr const char* name = "cholesky";
  static constexpr const char* schema = "(Tensor a, *, bool upper=False, bool check_nan=True) -> Tensor";
  static constexpr Autograd autograd = Autograd::decomposed;

  static Tensor raising(const char* api, const Tensor& a, bool upper, bool check_nan) {
    const auto [out, info] = call<CholeskyEx>(a, upper, false, check_nan);
    check_info(info, api);
    return out;
  }
  static Tensor kernel(const Tensor& a, bool upper, bool check_nan) {
    return raising("linalg.cholesky", a, upper, check_nan);
  }

  static Verdict verdict(CallSite& site, const Tensor& a, bool /*upper*/, bool /*check_nan*/) {
    return cholesky_verdict(site, a);
  }
  static Tensor substitute(const CallSite& /*site*/, const Tensor& a, bool upper, bool check_nan) {
    return raising(name, a, upper, check_nan);
  }
  static auto from_legacy(const Tensor& a, bool upper) { return std::tuple(a, upper, false); }
  static std::vector<Rule> replaces() { return {rule<Cholesky, from_legacy>(name, name, Keys::both)}; }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchops, library) { define<CholeskyEx, Cholesky, CholeskyGrad>(library); }

}  // namespace torchops
