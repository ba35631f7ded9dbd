// solve, solve_ex and their gradient.
#include "strided/linalg/small/routines/solve.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/linalg_solve_ex.h>

#include "ops/linalg/factor.h"
#include "ops/products/product.h"
#include "ops/support/snapshot.h"

namespace torchops {
namespace {

// Whether torch takes b for a batch of vectors.
bool are_vectors(const Tensor& a, const Tensor& b) {
  const auto equal = [](const c10::SymInt& x, const c10::SymInt& y) { return TORCH_GUARD_OR_FALSE(x.sym_eq(y)); };
  return b.dim() == 1 || (b.dim() + 1 == a.dim() &&
                          std::equal(b.sym_sizes().begin(), b.sym_sizes().end(), a.sym_sizes().begin(), equal));
}

// A right-hand side or a solution, as matrices with the system's matrix on their left.
Tensor as_columns(const Tensor& t, bool vectors, bool left) {
  return vectors ? t.unsqueeze(-1) : transposed_if(!left, t);
}

// a x = b for matrices b, even if they have one axis fewer than a.
Pair solve_matrices(const Tensor& a, const Tensor& b);

struct SolveEx : Operator {
  static constexpr const char* name = "solve_ex";
  static constexpr const char* schema =
      "(Tensor a, Tensor b, *, bool left=True, bool check_errors=False) -> (Tensor result, Tensor info)";

  static Pair kernel(const Tensor& a, const Tensor& b, bool left, bool check_errors) {
    check_square("solve", "a", a);
    check_alike("solve", "a", a, "b", b);
    const bool vectors = are_vectors(a, b);
    TORCH_CHECK(left || !vectors, "torchops.solve: with left=False, b ", b.sym_sizes(), " cannot be vectors");
    SizeVector sizes = solution_sizes("solve", a, (vectors ? b.unsqueeze(-1) : b).sym_sizes(), left);
    if (vectors) sizes.pop_back();
    const Tensor out = left ? empty_by_columns(sizes, a.options()) : at::empty_symint(sizes, a.options());
    const Tensor info = info_for(a);
    const auto with_aten = [&](Stream /*stream*/ = nullptr) {
      const auto [solution, status] = stock(a, b, left, false);
      out.copy_(solution);
      info.copy_(status);
    };
    if (needs_plan(out)) {
      using R = small::Solve;
      const auto sides = [&](const Tensor& t) { return vectors ? t.unsqueeze(-1) : with_matrix_on_left(t, left); };
      const SmallJob job(routine_of<R>(), {{R::A, a}, {R::B, sides(b)}, {R::X, sides(out)}, {R::Info, info}},
                         left ? 0 : small::kAdjointSystem);
      if (!job.run_or_record("out")) with_aten();
    } else {
      // With no right-hand side, the matrices still have their info.
      issue(a, with_aten);
    }
    if (check_errors && !a.is_meta()) check_info(info, "torch.linalg.solve_ex");
    return {out, info};
  }

  static Pair stock(const Tensor& a, const Tensor& b, bool left, bool check_errors) {
    return at::linalg_solve_ex(a, b, left, check_errors);
  }

  static auto saved(const Pair& results, const Tensor& a, const Tensor& b, bool left, bool /*check_errors*/) {
    return std::tuple(a, only_if(a.requires_grad(), std::get<0>(results)), are_vectors(a, b), left);
  }
  static Pair backward(const Backprop& back, const Tensor& a, const Tensor& out, bool vectors, bool left);

  static Pair mapped(const Tensor& a, const Tensor& b, bool left, bool check_errors) {
    const bool vectors = are_vectors(a, b);
    if (a.dim() < 2 || (vectors && !left)) return stock(a, b, left, check_errors);
    const auto [out, info] = call_mapped<SolveEx>({2, 2}, a, vectors ? b.unsqueeze(-1) : b, left, check_errors);
    return {vectors ? out.squeeze(-1) : out, info.view_symint(with_batch_of(a, {}))};
  }

  static Tensor tangent(const Tangents& d, const Pair& results, const Tensor& a, const Tensor& b, bool left,
                        bool /*check_errors*/) {
    const FullPrecision guard;
    const bool vectors = are_vectors(a, b);
    const auto columns = [&](const Tensor& t) { return as_columns(t, vectors, left); };
    const Tensor x = columns(std::get<0>(results));
    const Tensor moved = through(d[0], [&](const Tensor& da) { return torchops::matmul(da, x, !left); });
    const Tensor dx =
        std::get<0>(solve_matrices(transposed_if(!left, a), with_rank(minus(through(d[1], columns), moved), x.dim())));
    return vectors ? dx.squeeze(-1) : columns(dx);
  }

  // Torch's backward reads the factors that it saved, and ours factors the matrices again.
  static Verdict verdict(CallSite& site, const Tensor& a, const Tensor& b, bool left, bool /*check_errors*/) {
    const bool vectors = are_vectors(a, b);
    if (vectors && !left) return kInvalid;
    if (site.peer == Peer::inductor && (site.differentiates(a) || site.differentiates(b))) site.keep(a, {});
    const Verdict verdict = system_verdict(site, a, vectors ? b.unsqueeze(-1) : b, left);
    return !verdict.is_taken() || has_small_kernel(site, routine_of<small::Solve>(), a, as_columns(b, vectors, left))
               ? verdict
               : kNoKernel;
  }
  static Pair substitute(const CallSite& /*site*/, const Tensor& a, const Tensor& b, bool left, bool check_errors) {
    return call<SolveEx>(any_tensor(is_differentiated, a, b) ? snapshot(a) : a, b, left, check_errors);
  }
  // linalg.solve calls it.
  static std::vector<Rule> replaces() { return {rule<SolveEx>("solve", "linalg_solve_ex", Keys::transformed)}; }
};

Pair solve_matrices(const Tensor& a, const Tensor& b) {
  return call<SolveEx>(a, b.dim() + 1 == a.dim() ? b.unsqueeze(0) : b, true, false);
}

// db has the solution's shape. The matrices are factored again, which costs less than keeping their factors.
// da is stored by rows unless it is asked for `by_columns`.
struct SolveGrad : Operator {
  static constexpr const char* name = "solve_grad";
  static constexpr const char* schema =
      "(Tensor a, Tensor out, Tensor out_grad, bool[2] output_mask=[True, True], *, bool by_columns=False) -> "
      "(Tensor, Tensor)";

  static Pair kernel(const Tensor& a, const Tensor& out, const Tensor& g, std::array<bool, 2> mask, bool by_columns) {
    check_solution(name, a, out, g);
    if (mask[0] && needs_plan(g) && has_own_matrices(a, g)) {
      using R = small::SolveGrad;
      const Tensor da = transposed_if(by_columns, at::empty_symint(a.sym_sizes(), g.options()));
      const Tensor db = mask[1] ? empty_by_columns(g.sym_sizes(), g.options()) : Tensor();
      const SmallJob job(routine_of<R>(), {{R::A, a}, {R::X, out}, {R::G, g}, {R::DB, db}, {R::DA, da}});
      if (mask[1] ? job.run("db", "da") : job.run("da")) return {da, db};
    }
    return stock(a, out, g, mask, by_columns);
  }

  static Pair stock(const Tensor& a, const Tensor& out, const Tensor& g, std::array<bool, 2> mask, bool by_columns) {
    check_solution(name, a, out, g);
    if (!mask[0] && !mask[1]) return {};
    const FullPrecision guard;
    const Tensor db = recorded_as("db", [&] { return std::get<0>(solve_matrices(a.mH(), g)); });
    if (!mask[0]) return {Tensor(), db};
    const Tensor da = recorded_as("da", [&] {
      return by_columns ? outer_sum(out.neg().conj(), db.conj(), a).contiguous().mT()
                        : outer_sum(db, out.neg(), a).contiguous();
    });
    return {da, only_if(mask[1], db)};
  }
};

// Autograd sums db over the axes that b was broadcast along.
Pair SolveEx::backward(const Backprop& back, const Tensor& a, const Tensor& out, bool vectors, bool left) {
  const Tensor g = as_columns(back[0], vectors, left);
  const auto [da, db] = call<SolveGrad>(transposed_if(!left, a), out.defined() ? as_columns(out, vectors, left) : g, g,
                                        std::array{back.wants(0), back.wants(1)}, !left);
  return {da.defined() ? transposed_if(!left, da) : da, !db.defined() ? db
                                                        : vectors     ? db.squeeze(-1)
                                                                      : transposed_if(!left, db)};
}

struct Solve : Operator {
  static constexpr const char* name = "solve";
  static constexpr const char* schema = "(Tensor a, Tensor b, *, bool left=True) -> Tensor";
  static constexpr Autograd autograd = Autograd::decomposed;
  static constexpr Autocast autocast = Autocast::float32_on_cpu;

  static Tensor kernel(const Tensor& a, const Tensor& b, bool left) {
    const auto [out, info] = call<SolveEx>(a, b, left, false);
    check_info(info, "torch.linalg.solve");
    return out;
  }

  static Verdict verdict(CallSite& site, const Tensor& a, const Tensor& b, bool left) {
    return SolveEx::verdict(site, a, b, left, false);
  }
};

// How a stored program may name solve_ex. With `vectors`, b is one column.
struct StoredSolve : Operator {
  static constexpr const char* name = "_solve";
  static constexpr const char* schema = "(Tensor a, Tensor b, bool vectors, bool transposed) -> (Tensor, Tensor)";
  static constexpr Autograd autograd = Autograd::decomposed;

  static Pair kernel(const Tensor& a, const Tensor& b, bool vectors, bool /*transposed*/) {
    TORCH_CHECK(b.dim() >= 2 && (!vectors || is_one(b.sym_size(-1))), "torchops.", name, ": b ", b.sym_sizes(),
                vectors ? " is not one column" : " is not matrices");
    if (!vectors) return solve_matrices(a, b);
    const auto [out, info] = call<SolveEx>(a, b.squeeze(-1), true, false);
    return {out.unsqueeze(-1), info};
  }
};

}  // namespace

Tensor solution_of(const Tensor& a, const Tensor& b) { return std::get<0>(solve_matrices(a, b)); }

TORCH_LIBRARY_FRAGMENT(torchops, library) { define<SolveEx, Solve, SolveGrad, StoredSolve>(library); }

}  // namespace torchops
