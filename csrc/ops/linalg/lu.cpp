// lu_factor, lu_factor_ex, lu_solve and their gradients.
#include "strided/linalg/small/routines/lu.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/linalg_lu_factor_ex.h>
#include <ATen/ops/linalg_lu_solve.h>
#include <ATen/ops/lu_unpack.h>

#include "ops/linalg/factor.h"
#include "ops/products/product.h"

namespace torchops {
namespace {

SizeVector pivot_sizes(const Tensor& lu) {
  SizeVector sizes = lu.sym_sizes().slice(0, lu.dim() - 1).vec();
  sizes.back() = sizes.back().min(lu.sym_size(-1));
  return sizes;
}

void check_factors(const char* op, const Tensor& lu, const Tensor& pivots) {
  check_matrices(op, "lu", lu);
  TORCH_CHECK(pivots.scalar_type() == at::kInt && pivots.device() == lu.device(), "torchops.", op,
              ": pivots must be int32 on ", lu.device(), ", but they are ", pivots.scalar_type(), " on ",
              pivots.device());
  check_sizes(op, "pivots", pivots, "the factors' diagonal", pivot_sizes(lu));
}

// On the CPU torch refuses a pivot that names no row. On a GPU that would take a wait, and the kernels clamp it.
void check_pivot_range(const Tensor& lu, const Tensor& pivots) {
  if (!pivots.is_cpu() || !is_plain(pivots) || is_under_transform(pivots)) return;
  const Tensor dense = pivots.contiguous();
  for (const int32_t pivot : c10::ArrayRef(dense.const_data_ptr<int32_t>(), dense.numel())) {
    TORCH_CHECK(pivot >= 1 && pivot <= lu.size(-2), "Pivots given to lu_solve must all be ",
                pivot < 1 ? "greater or equal to 1" : "smaller or equal to LU.size(-2)",
                ". Did you properly pass the result of lu_factor?");
  }
}

Tensor permutation(const Tensor& lu, const Tensor& pivots) {
  check_pivot_range(lu, pivots);
  // On a GPU, torch ends the context at a pivot that names no row.
  const Tensor rows = pivots.is_cpu() ? pivots : pivots.clamp(1, lu.sym_size(-2));
  return std::get<0>(at::lu_unpack(lu.detach(), rows, /*unpack_data=*/false));
}

// L x, for the L in these square factors.
Tensor times_l(const Tensor& lu, const Tensor& x) { return x + torchops::matmul(lu.tril(-1), x); }

// L^H x.
Tensor times_l_adjoint(const Tensor& lu, const Tensor& x) { return x + torchops::matmul(lu.tril(-1).mH(), x); }

// L^-H x.
Tensor over_l_adjoint(const Tensor& lu, const Tensor& x) {
  return torchops::triangular_solve(lu.conj(), x, /*upper=*/false, /*transpose=*/true, /*left=*/true, /*unit=*/true);
}

// x U^-H.
Tensor over_u_adjoint(const Tensor& lu, const Tensor& x) {
  return torchops::triangular_solve(lu.conj(), x, /*upper=*/true, /*transpose=*/true, /*left=*/false);
}

struct LuFactorGrad : Operator {
  static constexpr const char* name = "lu_factor_grad";
  static constexpr const char* schema = "(Tensor lu, Tensor pivots, Tensor lu_grad) -> Tensor";

  static void check(const Tensor& lu, const Tensor& pivots, const Tensor& g) {
    check_factors(name, lu, pivots);
    check_alike(name, "lu_grad", g, "lu", lu);
    check_sizes(name, "lu_grad", g, "lu", lu.sym_sizes());
  }

  static Tensor kernel(const Tensor& lu, const Tensor& pivots, const Tensor& g) {
    using R = small::LuFactorGrad;
    check(lu, pivots, g);
    Tensor da = at::empty_symint(lu.sym_sizes(), lu.options());
    if (!needs_plan(da)) return da;
    if (lu.size(-1) == lu.size(-2) &&
        SmallJob(routine_of<R>(), {{R::LU, lu}, {R::Pivots, pivots}, {R::G, g}, {R::DA, da}}).run("da"))
      return da;
    da.reset();
    return stock(lu, pivots, g).contiguous();
  }

  // What lies beside or below the leading square is a triangular solve with one of its factors, which passes a part of
  // the gradient on to that factor.
  static Tensor stock(const Tensor& lu, const Tensor& pivots, const Tensor& g) {
    check(lu, pivots, g);
    const FullPrecision guard;
    const auto of_square = [](const Tensor& square, const Tensor& own) {
      const Tensor both = times_l_adjoint(square, own).tril(-1) + torchops::matmul(own, square.triu().mH()).triu();
      return over_l_adjoint(square, over_u_adjoint(square, both));
    };
    const c10::SymInt m = lu.sym_size(-2);
    const c10::SymInt n = lu.sym_size(-1);
    if (m == n) return torchops::matmul(permutation(lu, pivots), of_square(lu, g));
    const bool wide = m < n;
    const int64_t dim = wide ? -1 : -2;
    const auto split = [&](const Tensor& t) {
      return std::pair(t.slice_symint(dim, 0, wide ? m : n), t.slice_symint(dim, wide ? m : n));
    };
    const auto [square, rest] = split(lu);
    const auto [square_grad, rest_grad] = split(g);
    const Tensor outer = wide ? over_l_adjoint(square, rest_grad) : over_u_adjoint(square, rest_grad);
    const Tensor passed =
        wide ? torchops::matmul(outer, rest.mH()).tril(-1) : torchops::matmul(rest.mH(), outer).triu();
    return torchops::matmul(permutation(lu, pivots), at::cat({of_square(square, square_grad - passed), outer}, dim));
  }
};

struct LuFactorEx : OnMatrices {
  static constexpr const char* name = "lu_factor_ex";
  static constexpr const char* schema =
      "(Tensor a, *, bool pivot=True, bool check_errors=False) -> (Tensor LU, Tensor pivots, Tensor info)";

  static Triple kernel(const Tensor& a, bool pivot, bool check_errors) {
    using R = small::LuFactor;
    check_matrices(name, "a", a);
    Tensor lu = empty_by_columns(a.sym_sizes(), a.options());
    Tensor pivots = a.new_empty_symint(pivot_sizes(a), at::kInt);
    Tensor info = info_for(a);
    if (!needs_plan(lu) || (!pivot && a.is_meta())) return {lu, pivots, info};
    if (!pivot ||
        !SmallJob(routine_of<R>(), {{R::A, a}, {R::LU, lu}, {R::Pivots, pivots}, {R::Info, info}}).run_or_record("out"))
      at::linalg_lu_factor_ex_out(lu, pivots, info, a, pivot);
    if (check_errors && !a.is_meta()) check_info(info, "torch.linalg.lu_factor_ex");
    return {lu, pivots, info};
  }

  static Triple stock(const Tensor& a, bool pivot, bool check_errors) {
    return at::linalg_lu_factor_ex(a, pivot, check_errors);
  }

  static auto saved(const Triple& results, const Tensor& /*a*/, bool /*pivot*/, bool /*check_errors*/) {
    return std::tuple(std::get<0>(results), std::get<1>(results));
  }
  static Tensor backward(const Backprop& back, const Tensor& lu, const Tensor& pivots) {
    return back[0].defined() ? call<LuFactorGrad>(lu, pivots, back[0]) : Tensor();
  }

  // With P^T dA = dL U + L dU, the leading square gives L^-1 P^T dA U^-1, whose triangles belong to the two factors.
  static Tensor tangent(const Tangents& d, const Triple& results, const Tensor& /*a*/, bool /*pivot*/,
                        bool /*check_errors*/) {
    const FullPrecision guard;
    const Tensor& lu = std::get<0>(results);
    const c10::SymInt k = lu.sym_size(-2).min(lu.sym_size(-1));
    const auto leading = [&](const Tensor& t) { return t.slice_symint(-2, 0, k).slice_symint(-1, 0, k); };
    const Tensor square = leading(lu);
    const auto over_l = [&](const Tensor& t) {
      return torchops::triangular_solve(square, t, false, false, true, /*unit=*/true);
    };
    const auto over_u = [&](const Tensor& t) {
      return torchops::triangular_solve(square, t, true, false, /*left=*/false);
    };
    const Tensor da = torchops::matmul(permutation(lu, std::get<1>(results)), d[0], /*transpose_x=*/true);
    const Tensor both = over_l(over_u(leading(da)));
    const Tensor dl = times_l(square, both.tril(-1));
    const Tensor du = torchops::matmul(both.triu(), square.triu());
    if (lu.sym_size(-2) == lu.sym_size(-1)) return dl + du;
    const bool wide = lu.sym_size(-2) == k;
    const int64_t dim = wide ? -1 : -2;
    const auto rest = [&](const Tensor& t) { return t.slice_symint(dim, k); };
    return at::cat({dl + du, wide ? over_l(rest(da) - torchops::matmul(dl, rest(lu)))
                                  : over_u(rest(da) - torchops::matmul(rest(lu), du))},
                   dim);
  }

  static Verdict verdict(CallSite& site, const Tensor& a, bool pivot, bool /*check_errors*/) {
    if (is_one_lapack_call(site, a)) return kNothingToGain;
    if (a.is_complex() && site.target(a).cuda) return declined("torch chooses other complex pivots than LAPACK does");
    if (!pivot) return beyond_limit("torchops has no kernel without pivoting");
    if (site.differentiates(a) && a.dim() >= 2 && a.size(-1) != a.size(-2))
      return beyond_limit("torchops has no kernel for the gradient of a rectangle");
    return decomposition_verdict(site, a, routine_of<small::LuFactor>(), &routine_of<small::LuFactorGrad>());
  }
  // linalg.lu_factor, linalg.lu and torch.lu call it.
  static std::vector<Rule> replaces() { return {rule<LuFactorEx>("lu_factor", "linalg_lu_factor_ex", Keys::both)}; }
};

struct LuFactor : Operator {
  static constexpr const char* name = "lu_factor";
  static constexpr const char* schema = "(Tensor a, *, bool pivot=True) -> (Tensor LU, Tensor pivots)";
  static constexpr Autograd autograd = Autograd::decomposed;

  static Pair kernel(const Tensor& a, bool pivot) {
    const auto [lu, pivots, info] = call<LuFactorEx>(a, pivot, false);
    check_info(info, "torch.linalg.lu_factor");
    return {lu, pivots};
  }

  static Verdict verdict(CallSite& site, const Tensor& a, bool pivot) {
    return LuFactorEx::verdict(site, a, pivot, false);
  }
};

SizeVector check_lu_system(const char* op, const Tensor& lu, const Tensor& pivots, const char* name, const Tensor& b,
                           bool left) {
  check_square(op, "lu", lu);
  check_factors(op, lu, pivots);
  check_alike(op, name, b, "lu", lu);
  return solution_sizes(op, lu, b.sym_sizes(), left);
}

struct LuSolve : Operator {
  static constexpr const char* name = "lu_solve";
  static constexpr const char* schema =
      "(Tensor lu, Tensor pivots, Tensor b, *, bool left=True, bool adjoint=False) -> Tensor";

  static Tensor kernel(const Tensor& lu, const Tensor& pivots, const Tensor& b, bool left, bool adjoint) {
    using R = small::LuSolve;
    const SizeVector sizes = check_lu_system(name, lu, pivots, "b", b, left);
    const auto allocate = [&] {
      return left ? empty_by_columns(sizes, b.options()) : at::empty_symint(sizes, b.options());
    };
    if (Tensor out = allocate(); !needs_plan(out)) {
      return out;
    } else {
      check_pivot_range(lu, pivots);
      const SmallJob job(routine_of<R>(),
                         {{R::LU, lu},
                          {R::Pivots, pivots},
                          {R::B, with_matrix_on_left(b, left)},
                          {R::X, with_matrix_on_left(out, left)}},
                         adjoint == left ? small::kAdjointSystem : 0);
      if (job.run_or_record("out")) return out;
    }
    return stock(lu, pivots, b, left, adjoint).resolve_conj();
  }

  // Torch steps from one matrix to the next by the stride of the last batch axis, which means nothing if its size is 1.
  static bool ends_batch_with_one(const Tensor& lu) { return lu.dim() > 3 && is_one(lu.sym_size(-3)); }

  static Tensor stock(const Tensor& lu, const Tensor& pivots, const Tensor& b, bool left, bool adjoint) {
    if (!ends_batch_with_one(lu) || pivots.dim() + 1 != lu.dim())
      return at::linalg_lu_solve(lu, pivots, b, left, adjoint);
    return at::linalg_lu_solve(lu.squeeze(-3).mT().unsqueeze(-3).mT(), pivots.squeeze(-2).unsqueeze(-2), b, left,
                               adjoint);
  }

  static auto saved(const Tensor& out, const Tensor& lu, const Tensor& pivots, const Tensor& /*b*/, bool left,
                    bool adjoint) {
    return std::tuple(lu, pivots, only_if(lu.requires_grad(), out), left, adjoint);
  }
  static Triple backward(const Backprop& back, const Tensor& lu, const Tensor& pivots, const Tensor& out, bool left,
                         bool adjoint);

  static Tensor mapped(const Tensor& lu, const Tensor& pivots, const Tensor& b, bool left, bool adjoint) {
    check_lu_system(name, lu, pivots, "b", b, left);
    const Mapping mapping = mapping_of(lu, pivots, b);
    // The factors and their pivots must have one batch.
    const auto matched = [&](const Tensor& t, const Tensor& other) {
      if (mapping.maps(t) || !mapping.maps(other)) return t;
      SizeVector sizes = t.sym_sizes().vec();
      sizes.insert(sizes.begin(), mapping.size());
      return mapping.wrap(t.expand_symint(sizes));
    };
    return call_mapped<LuSolve>({2, 1, 2}, matched(lu, pivots), matched(pivots, lu), b, left, adjoint);
  }

  static Tensor tangent(const Tangents& d, const Tensor& out, const Tensor& lu, const Tensor& pivots,
                        const Tensor& /*b*/, bool left, bool adjoint) {
    const FullPrecision guard;
    const Tensor moved = through(d[0], [&](const Tensor& t) {
      const Tensor da =
          torchops::matmul(permutation(lu, pivots), torchops::matmul(t.tril(-1), lu.triu()) + times_l(lu, t.triu()));
      return left ? torchops::matmul(adjoint ? da.mH() : da, out) : torchops::matmul(out, adjoint ? da.mH() : da);
    });
    return call<LuSolve>(lu, pivots, minus(d[2], moved), left, adjoint);
  }

  static Verdict verdict(CallSite& site, const Tensor& lu, const Tensor& pivots, const Tensor& b, bool left,
                         bool /*adjoint*/) {
    const Verdict verdict = system_verdict(site, lu, b, left);
    if (!verdict.is_taken()) return verdict;
    if (pivots.scalar_type() != at::kInt || pivots.sizes() != lu.sizes().slice(0, lu.dim() - 1)) return kInvalid;
    if (ends_batch_with_one(lu)) return {Verdict::Outcome::required, "torch may read the wrong factors"};
    return has_small_kernel(site, routine_of<small::LuSolve>(), lu, transposed_if(!left, b)) ? verdict : kNoKernel;
  }
  // torch.lu_solve calls it.
  static std::vector<Rule> replaces() { return {rule<LuSolve>(name, "linalg_lu_solve", Keys::both)}; }
};

// db has the solution's shape.
struct LuSolveGrad : Operator {
  static constexpr const char* name = "lu_solve_grad";
  static constexpr const char* schema =
      "(Tensor lu, Tensor pivots, Tensor out, Tensor out_grad, bool[2] output_mask=[True, True], *, bool left=True, "
      "bool adjoint=False) -> (Tensor, Tensor)";

  static Pair gradients(const Tensor& lu, const Tensor& pivots, const Tensor& out, const Tensor& g,
                        std::array<bool, 2> mask, bool left, bool adjoint, bool may_fuse) {
    using R = small::LuSolveGrad;
    check_sizes(name, "out", out, "the solution", check_lu_system(name, lu, pivots, "out", out, left));
    check_alike(name, "out_grad", g, "out", out);
    check_sizes(name, "out_grad", g, "out", out.sym_sizes());
    if (!mask[0] && !mask[1]) return {};
    const FullPrecision guard;
    const Tensor db = recorded_as("db", [&] { return call<LuSolve>(lu, pivots, g, left, !adjoint); });
    if (!mask[0]) return {Tensor(), db};
    // The gradient of the matrix that was factored is -y z^H.
    const Tensor y = with_matrix_on_left(adjoint == left ? out : db, left);
    const Tensor z = with_matrix_on_left(adjoint == left ? db : out, left);
    if (may_fuse && lu.is_meta() && !needs_plan(lu)) return {lu.new_empty_symint(lu.sym_sizes()), only_if(mask[1], db)};
    if (may_fuse && needs_plan(g) && has_own_matrices(lu, y)) {
      const Tensor dlu = at::empty(lu.sizes(), lu.options());
      if (SmallJob(routine_of<R>(), {{R::LU, lu}, {R::Pivots, pivots}, {R::Y, y}, {R::Z, z}, {R::DLU, dlu}}).run("dlu"))
        return {dlu, only_if(mask[1], db)};
    }
    const Tensor w = torchops::matmul(permutation(lu, pivots).mT(), outer_sum(y, z.neg(), lu));
    const Tensor dlu = torchops::matmul(w, lu.triu().mH()).tril(-1) + times_l_adjoint(lu, w).triu();
    return {dlu.contiguous(), only_if(mask[1], db)};
  }

  static Pair kernel(const Tensor& lu, const Tensor& pivots, const Tensor& out, const Tensor& g,
                     std::array<bool, 2> mask, bool left, bool adjoint) {
    return gradients(lu, pivots, out, g, mask, left, adjoint, /*may_fuse=*/true);
  }

  static Pair stock(const Tensor& lu, const Tensor& pivots, const Tensor& out, const Tensor& g,
                    std::array<bool, 2> mask, bool left, bool adjoint) {
    return gradients(lu, pivots, out, g, mask, left, adjoint, /*may_fuse=*/false);
  }
};

// Autograd sums db over the axes that b was broadcast along.
Triple LuSolve::backward(const Backprop& back, const Tensor& lu, const Tensor& pivots, const Tensor& out, bool left,
                         bool adjoint) {
  const auto [dlu, db] = call<LuSolveGrad>(lu, pivots, out.defined() ? out : back[0], back[0],
                                           std::array{back.wants(0), back.wants(2)}, left, adjoint);
  return {dlu, Tensor(), db};
}

}  // namespace

Pair lu_of(const Tensor& a) {
  const auto [lu, pivots, info] = call<LuFactorEx>(a, /*pivot=*/true, /*check_errors=*/false);
  return {lu, pivots};
}

Tensor solution_by_lu(const Pair& factors, const Tensor& b) {
  return call<LuSolve>(std::get<0>(factors), std::get<1>(factors), b, /*left=*/true, /*adjoint=*/false);
}

TORCH_LIBRARY_FRAGMENT(torchops, library) { define<LuFactorEx, LuFactor, LuFactorGrad, LuSolve, LuSolveGrad>(library); }

}  // namespace torchops
