// cholesky, cholesky_ex and their gradient.
#include <ATen/ops/linalg_cholesky_ex.h>
#include <ATen/ops/where.h>

#include "ops/linalg/factor.h"
#include "ops/products/product.h"
#include "ops/support/autocast.h"
#include "ops/support/copy.h"
#include "ops/support/planning.h"

namespace torchops {
namespace {

using Pair = std::tuple<Tensor, Tensor>;

// The four blocks of a batch of matrices, whose first diagonal block has this order.
struct Blocks {
  Blocks(const Tensor& t, int64_t leading)
      : first(t.slice(-2, 0, leading).slice(-1, 0, leading)),
        below(t.slice(-2, leading).slice(-1, 0, leading)),
        beside(t.slice(-2, 0, leading).slice(-1, leading)),
        last(t.slice(-2, leading).slice(-1, leading)) {}

  Tensor first, below, beside, last;
};

// l l^H = a, for views whose lower triangles count. `l` may be `a`.
void factor(const Tensor& a, const Tensor& l, const Tensor& info, int64_t first_row, const std::string& name) {
  const Factoring job{Operation::cholesky, {a, {}, l, {}, {}, false, false, false}, info, first_row};
  const auto plan = job.plan();
  if (job.run(*plan, name)) return;
  if (plan->leading == 0) {
    if (l.is_meta()) return;
    auto [block, failed] = at::linalg_cholesky_ex(a);
    // cuSOLVER reports no failure at a NaN.
    const auto [broken, place] = block.diagonal(0, -2, -1).isnan().max(-1);
    failed = at::where(broken & (failed.eq(0) | place.lt(failed)), place + 1, failed);
    l.copy_(block);
    info.copy_(first_row == 0 ? failed : at::where(info.ne(0) | failed.eq(0), info, failed + first_row));
    return;
  }
  const Blocks from(a, plan->leading);
  const Blocks to(l, plan->leading);
  const bool in_place = a.is_same(l);
  factor(in_place ? to.first : from.first, to.first, info, first_row, "out block");
  substitute({to.first, from.below.mT(), to.below.mT(), {}, {}, false, false, l.is_complex()}, "out panel", 0);
  const Matrices panel = Matrices::of(to.below, "out");
  contract(panel, panel.adjoint(), Matrices::of(to.last, "out update"), {-1, 1, in_place ? to.last : from.last});
  if (!l.is_meta()) to.beside.zero_();
  factor(to.last, to.last, info, first_row + plan->leading, "out block");
}

// The gradient of l l^T, from the lower triangle of g, which is l's. They are real, and `da` may be `g`.
void differentiate(const Tensor& l, const Tensor& g, const Tensor& da, const std::string& name) {
  const Factoring job{Operation::cholesky_grad, {l, g, da, {}, {}, false, false, false}};
  const auto plan = job.plan();
  if (job.run(*plan, name)) return;
  if (plan->leading == 0) {
    const Tensor product = torchops::matmul(l, g.tril(), /*transpose_x=*/true).tril_();
    if (!da.is_meta()) da.copy_(product).add_(product.tril_(-1).mT()).mul_(0.5);
    for (const Tensor& side : {da, da.mT()})
      substitute({l.mT(), side, side, {}, {}, true, false, false}, "da solve", 0);
    return;
  }
  const Blocks factor(l, plan->leading);
  const Blocks from(g, plan->leading);
  const Blocks to(da, plan->leading);
  const bool in_place = g.is_same(da);
  const Matrices panel = Matrices::of(factor.below, "out");
  differentiate(factor.last, in_place ? to.last : from.last, to.last, "da block");
  contract(Matrices::of(to.last, "da"), panel, Matrices::of(to.below, "da update"),
           {-1, 0.5, in_place ? to.below : from.below});
  // The panel is solved into the place of its mirror image, and copied back.
  substitute({factor.first.mT(), to.below.mT(), to.beside, {}, {}, true, false, false}, "da panel", 0);
  if (!da.is_meta()) copy_values(to.beside.mT(), to.below);
  contract(Matrices::of(to.beside, "da"), panel, Matrices::of(to.first, "da update"),
           {-2, 1, in_place ? to.first : from.first});
  differentiate(factor.first, to.first, to.first, "da block");
}

struct CholeskyGrad {
  static constexpr const char* name = "cholesky_grad";

  static Tensor kernel(const Tensor& out, const Tensor& g, bool upper) {
    // Torch's complex gradient has a skew-Hermitian part, which only its own formula gives.
    if (out.is_complex()) return stock(out, g, upper);
    check_square_result(name, out, g);
    Tensor da = empty_by_columns(out.sym_sizes(), out.options());
    if (!needs_plan(da)) return da;
    const FullPrecision guard;
    // It is symmetric, so it is written in the order in which the lower triangle of an upper factor's transpose lies.
    merge_repeated_reports(
        [&] { differentiate(transposed_if(upper, out), transposed_if(upper, g), transposed_if(upper, da), "da"); });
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

  static constexpr auto record = stock;
};

struct CholeskyEx {
  static constexpr const char* name = "cholesky_ex";

  static Pair kernel(const Tensor& a, bool upper, bool check_errors) {
    check_square(name, "a", a);
    const Tensor info = info_for(a);
    const Tensor out = empty_by_columns(a.sym_sizes(), a.options());
    if (!needs_plan(out)) return {out, info};
    const FullPrecision guard;
    merge_repeated_reports([&] { factor(transposed_if(upper, a), transposed_if(upper, out), info, 0, "out"); });
    if (check_errors && !a.is_meta()) check_info(info, "linalg.cholesky_ex");
    return {out, info};
  }

  static Pair stock(const Tensor& a, bool upper, bool check_errors) {
    return at::linalg_cholesky_ex(a, upper, check_errors);
  }

  struct Function : torch::autograd::Function<Function> {
    static variable_list forward(AutogradContext* ctx, const Tensor& a, bool upper, bool check_errors) {
      const auto [out, info] = call_below_autograd<CholeskyEx>(a, upper, check_errors);
      ctx->set_materialize_grads(false);
      ctx->mark_non_differentiable({info});
      ctx->save_for_backward({out});
      ctx->saved_data["upper"] = upper;
      return {out, info};
    }

    static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
      if (!grads[0].defined()) return variable_list(3);
      return {call<CholeskyGrad>(saved_tensors(ctx)[0], strided_gradient(grads[0]), ctx->saved_data["upper"].toBool()),
              Tensor(), Tensor()};
    }
  };

  static Pair record(const Tensor& a, bool upper, bool check_errors) {
    const variable_list results = Function::apply(a, upper, check_errors);
    return {results[0], results[1]};
  }
};

struct Cholesky {
  static constexpr const char* name = "cholesky";

  static Tensor kernel(const Tensor& a, bool upper) {
    const auto [out, info] = call<CholeskyEx>(a, upper, false);
    check_info(info, "linalg.cholesky");
    return out;
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchops, library) {
  define<CholeskyEx>(library, "(Tensor a, *, bool upper=False, bool check_errors=False) -> (Tensor L, Tensor info)");
  define_decomposed<Cholesky>(library, "(Tensor a, *, bool upper=False) -> Tensor");
  define<CholeskyGrad>(library, "(Tensor out, Tensor out_grad, *, bool upper=False) -> Tensor");
  define_in_float<CholeskyEx>(library);
}

}  // namespace torchops
