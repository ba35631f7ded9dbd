// inv, solve, their _ex forms and their gradients.
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/linalg_inv_ex.h>
#include <ATen/ops/linalg_solve_ex.h>

#include "ops/linalg/factor.h"
#include "ops/products/product.h"
#include "ops/support/autocast.h"
#include "ops/support/planning.h"

namespace torchops {
namespace {

using Pair = std::tuple<Tensor, Tensor>;

// -out^H g out^H.
struct InverseGrad {
  static constexpr const char* name = "inv_grad";

  static Tensor kernel(const Tensor& out, const Tensor& g) {
    check_square_result(name, out, g);
    Tensor da = at::empty_symint(out.sym_sizes(), out.options());
    if (!needs_plan(da)) return da;
    const Factoring job{Operation::inverse_grad, {out.mT(), g, da, {}, {}, false, false, out.is_complex()}};
    if (const auto plan = job.plan(); plan->route == &strided::factor::staged::kRoute && job.run(*plan, "da"))
      return da;
    const FullPrecision guard;
    const Tensor half = torchops::matmul(g, out.mH());
    contract(Matrices::of(out, "out").adjoint(), Matrices::of(half, "out_grad"), Matrices::of(da, "da"), {-1, 0, {}});
    return da;
  }

  static Tensor stock(const Tensor& out, const Tensor& g) {
    check_square_result(name, out, g);
    const FullPrecision guard;
    return torchops::matmul(out.mH(), torchops::matmul(g, out.mH())).neg();
  }

  static constexpr auto record = stock;
};

struct InverseEx {
  static constexpr const char* name = "inv_ex";

  static Pair kernel(const Tensor& a, bool check_errors) {
    check_square(name, "a", a);
    const Tensor info = info_for(a);
    Tensor out = empty_by_columns(a.sym_sizes(), a.options());
    if (!needs_plan(out)) return {out, info};
    Factoring job{Operation::inverse, {a, {}, out, {}, {}, false, false, false}, info};
    if (!job.run(*job.plan(), "out") && !a.is_meta()) {
      out = job.systems.x = Tensor();
      return stock(a, check_errors);
    }
    if (check_errors && !a.is_meta()) check_info(info, "linalg.inv_ex");
    return {out, info};
  }

  static Pair stock(const Tensor& a, bool check_errors) { return at::linalg_inv_ex(a, check_errors); }

  struct Function : torch::autograd::Function<Function> {
    static variable_list forward(AutogradContext* ctx, const Tensor& a, bool check_errors) {
      const auto [out, info] = call_below_autograd<InverseEx>(a, check_errors);
      ctx->set_materialize_grads(false);
      ctx->mark_non_differentiable({info});
      ctx->save_for_backward({out});
      return {out, info};
    }

    static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
      if (!grads[0].defined()) return variable_list(2);
      return {call<InverseGrad>(saved_tensors(ctx)[0], strided_gradient(grads[0])), Tensor()};
    }
  };

  static Pair record(const Tensor& a, bool check_errors) {
    const variable_list results = Function::apply(a, check_errors);
    return {results[0], results[1]};
  }
};

struct Inverse {
  static constexpr const char* name = "inv";

  static Tensor kernel(const Tensor& a) {
    const auto [out, info] = call<InverseEx>(a, false);
    check_info(info, "linalg.inv");
    return out;
  }
};

// a x = b, for matrices b. With `vectors`, b has one column and x is stored as torch stores a batch of vectors.
// If `a` is the transpose of the caller's, so is the layout of its gradient.
struct SolveMatrices {
  static constexpr const char* name = "_solve";

  static SizeVector strides_of(Sizes sizes, bool vectors) {
    SizeVector strides = strides_by_columns(sizes.slice(0, sizes.size() - (vectors ? 1 : 0)));
    if (vectors) strides.emplace_back(1);
    return strides;
  }

  static Pair kernel(const Tensor& a, const Tensor& b, bool vectors, bool transposed) {
    check_square("solve", "a", a);
    check_alike("solve", "a", a, "b", b);
    const SizeVector sizes = solution_sizes("solve", a, b.sym_sizes(), /*left=*/true);
    TORCH_CHECK(!vectors || is_one(sizes.back()), "torchops.", name, ": b ", b.sym_sizes(), " is not one column");
    const SizeVector strides = strides_of(sizes, vectors);
    const Tensor info = info_for(a);
    const Tensor out = at::empty_strided_symint(sizes, strides, a.options());
    if (a.is_meta() && !needs_plan(out)) return {out, info};
    const Factoring job{Operation::solve, {a, b, out, {}, {}, false, false, false}, info};
    if ((needs_plan(out) && job.run(*job.plan(), "out")) || a.is_meta()) return {out, info};
    const auto [solution, status] = stock(a, b, vectors, transposed);
    return {out.copy_(solution), status};
  }

  static Pair stock(const Tensor& a, const Tensor& b, bool /*vectors*/, bool /*transposed*/) {
    // Torch would take a b of one axis fewer than a for vectors.
    return at::linalg_solve_ex(a, b.dim() + 1 == a.dim() ? b.unsqueeze(0) : b);
  }

  static Pair record(const Tensor& a, const Tensor& b, bool vectors, bool transposed);
};

// db has the solution's shape. The matrices are factored again, which costs less than keeping their factors.
// da is stored by rows unless it is asked for `by_columns`.
struct SolveGrad {
  static constexpr const char* name = "solve_grad";

  static Pair kernel(const Tensor& a, const Tensor& out, const Tensor& g, std::array<bool, 2> mask, bool by_columns) {
    check_solution(name, a, out, g);
    if (!mask[0] || !needs_plan(g)) return stock(a, out, g, mask, by_columns);
    Tensor da = transposed_if(by_columns, at::empty_symint(a.sym_sizes(), g.options()));
    Tensor db = empty_by_columns(g.sym_sizes(), g.options());
    Factoring job{Operation::solve, {a.mT(), g, db, out, da, false, false, a.is_complex()}};
    if (const auto plan = job.plan(); plan->fused && job.run(*plan, "db")) return {da, mask[1] ? db : Tensor()};
    job = {};
    da = db = Tensor();
    return stock(a, out, g, mask, by_columns);
  }

  static Pair stock(const Tensor& a, const Tensor& out, const Tensor& g, std::array<bool, 2> mask, bool by_columns) {
    check_solution(name, a, out, g);
    if (!mask[0] && !mask[1]) return {};
    const FullPrecision guard;
    const Tensor db = std::get<0>(call<SolveMatrices>(a.mH(), g, false, false));
    if (explaining() && g.numel() != 0) rename_last_report("db");
    if (!mask[0]) return {Tensor(), db};
    const Tensor da = by_columns ? outer_sum(out.neg().conj(), db.conj(), a).contiguous().mT()
                                 : outer_sum(db, out.neg(), a).contiguous();
    if (explaining() && g.numel() != 0) rename_last_report("da");
    return {da, mask[1] ? db : Tensor()};
  }

  static constexpr auto record = stock;
};

struct SolveFunction : torch::autograd::Function<SolveFunction> {
  static variable_list forward(AutogradContext* ctx, const Tensor& a, const Tensor& b, bool vectors, bool transposed) {
    const auto [out, info] = call_below_autograd<SolveMatrices>(a, b, vectors, transposed);
    ctx->set_materialize_grads(false);
    ctx->mark_non_differentiable({info});
    ctx->save_for_backward({a, a.requires_grad() ? out : Tensor()});
    ctx->saved_data["transposed"] = transposed;
    return {out, info};
  }

  // Autograd sums db over the axes that b was broadcast along.
  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    if (!grads[0].defined()) return variable_list(4);
    const variable_list saved = saved_tensors(ctx);
    const Tensor g = strided_gradient(grads[0]);
    const auto [da, db] = call<SolveGrad>(saved[0], saved[1].defined() ? saved[1] : g, g,
                                          std::array{ctx->needs_input_grad(0), ctx->needs_input_grad(1)},
                                          ctx->saved_data["transposed"].toBool());
    return {da, db, Tensor(), Tensor()};
  }
};

Pair SolveMatrices::record(const Tensor& a, const Tensor& b, bool vectors, bool transposed) {
  const variable_list results = SolveFunction::apply(a, b, vectors, transposed);
  return {results[0], results[1]};
}

struct SolveEx {
  static constexpr const char* name = "solve_ex";

  static Pair kernel(const Tensor& a, const Tensor& b, bool left, bool check_errors) {
    if (is_transformed(a, b) || any_tensor(is_foreign, a, b)) return at::linalg_solve_ex(a, b, left, check_errors);
    check_square("solve", "a", a);
    const bool vectors = are_vectors(a, b);
    TORCH_CHECK(left || !vectors, "torchops.solve: with left=False, b ", b.sym_sizes(), " cannot be vectors");
    solution_sizes("solve", a, (vectors ? b.unsqueeze(-1) : b).sym_sizes(), left);
    const auto [out, info] =
        call<SolveMatrices>(left ? a : a.mT(), vectors ? b.unsqueeze(-1) : transposed_if(!left, b), vectors, !left);
    if (check_errors) check_info(info, "torch.linalg.solve_ex");
    return {vectors ? out.squeeze(-1) : transposed_if(!left, out), info};
  }
};

struct Solve {
  static constexpr const char* name = "solve";

  static Tensor kernel(const Tensor& a, const Tensor& b, bool left) {
    const auto [out, info] = call<SolveEx>(a, b, left, false);
    check_info(info, "torch.linalg.solve");
    return out;
  }
};

}  // namespace

bool are_vectors(const Tensor& a, const Tensor& b) {
  const auto equal = [](const c10::SymInt& x, const c10::SymInt& y) { return TORCH_GUARD_OR_FALSE(x.sym_eq(y)); };
  return b.dim() == 1 || (b.dim() + 1 == a.dim() &&
                          std::equal(b.sym_sizes().begin(), b.sym_sizes().end(), a.sym_sizes().begin(), equal));
}

TORCH_LIBRARY_FRAGMENT(torchops, library) {
  define<InverseEx>(library, "(Tensor a, *, bool check_errors=False) -> (Tensor inverse, Tensor info)");
  define_decomposed<Inverse>(library, "(Tensor a) -> Tensor");
  define<InverseGrad>(library, "(Tensor out, Tensor out_grad) -> Tensor");
  define<SolveMatrices>(library, "(Tensor a, Tensor b, bool vectors, bool transposed) -> (Tensor, Tensor)");
  define_decomposed<SolveEx>(
      library, "(Tensor a, Tensor b, *, bool left=True, bool check_errors=False) -> (Tensor result, Tensor info)");
  define_decomposed<Solve>(library, "(Tensor a, Tensor b, *, bool left=True) -> Tensor");
  define<SolveGrad>(library,
                    "(Tensor a, Tensor out, Tensor out_grad, bool[2] output_mask=[True, True], *, bool "
                    "by_columns=False) -> (Tensor, Tensor)");
  define_in_float<InverseEx, Solve>(library);
}

}  // namespace torchops
