// triangular_solve and its gradient.
#include "ops/linalg/triangular_solve.h"

#include <ATen/OpMathType.h>

#include "ops/linalg/factor.h"
#include "ops/linalg/substitute.h"
#include "ops/products/product.h"

namespace torchops {
namespace {

// op(a) x = b, or x op(a) = b, which is the same with everything transposed.
struct Variant {
  bool upper, transpose, unit, left;

  bool flips() const { return transpose == left; }
  Tensor matrix(const Tensor& a) const { return flips() ? a.mT() : a; }
  bool matrix_is_upper() const { return upper != flips(); }
  Tensor sides(const Tensor& t) const { return left || !t.defined() ? t : t.mT(); }
};

// The kernels take no half types, and no lazy flags but the matrix's conjugation. This makes the copies that
// bridge that gap, and counts them.
class Inputs {
 public:
  Tensor plain(const Tensor& t, bool keep_conj = false) {
    const at::ScalarType type = at::toOpMathType(t.scalar_type());
    if (type == t.scalar_type() && !t.is_neg() && (keep_conj || !t.is_conj())) return t;
    Tensor stored = t;
    for (int64_t d = 0; d < t.dim(); ++d) {
      if (t.stride(d) == 0) stored = stored.slice(d, 0, 1);
    }
    const Tensor copy = stored.to(type).resolve_conj().resolve_neg();
    copied_bytes += copy.numel() * copy.element_size();
    return copy.expand(t.sizes());
  }

  int64_t copied_bytes = 0;
};

// `result` itself, or an fp32 tensor to compute it in.
Tensor working_copy_of(const Tensor& result) {
  const at::ScalarType type = at::toOpMathType(result.scalar_type());
  return type == result.scalar_type() ? result : result.new_empty_strided(result.sizes(), result.strides(), type);
}

void round_into(const Tensor& result, const Tensor& working) {
  if (!working.is_same(result)) result.copy_(working);
}

// The elements that a solve reads, and zeros elsewhere.
Tensor read_part(const Tensor& a, bool upper, bool unit) {
  return upper ? a.triu(unit ? 1 : 0) : a.tril(unit ? -1 : 0);
}

struct TriangularSolve : Operator {
  static constexpr const char* name = "triangular_solve";
  static constexpr const char* schema =
      "(Tensor a, Tensor b, bool upper=True, bool transpose=False, bool unitriangular=False, *, bool left=True) -> "
      "Tensor";
  static constexpr bool reads_lazy_views = true;

  static Tensor kernel(const Tensor& a, const Tensor& b, bool upper, bool transpose, bool unit, bool left) {
    const Variant v{upper, transpose, unit, left};
    check_alike(name, "a", a, "b", b);
    Tensor out = empty_by_columns(solution_sizes(name, a, b.sym_sizes(), left), b.options());
    if (!needs_plan(out)) return out;
    Inputs inputs;
    const Tensor m = v.matrix(inputs.plain(a, /*keep_conj=*/true));
    const Tensor sides = v.sides(inputs.plain(b));
    const Tensor x = working_copy_of(out);
    solve_triangular_systems(
        {.m = m, .b = sides, .x = v.sides(x), .upper = v.matrix_is_upper(), .unit = unit, .conj = m.is_conj()}, "out",
        inputs.copied_bytes);
    round_into(out, x);
    return out;
  }

  static Tensor stock(const Tensor& a, const Tensor& b, bool upper, bool transpose, bool unit, bool left) {
    const at::ScalarType type = at::toOpMathType(b.scalar_type());
    return at::linalg_solve_triangular(transposed_if(transpose, a).to(type), b.to(type), upper != transpose, left, unit)
        .to(b.scalar_type());
  }

  static auto saved(const Tensor& out, const Tensor& a, const Tensor& b, bool upper, bool transpose, bool unit,
                    bool left) {
    return std::tuple(a, only_if(a.requires_grad(), out), geometry_of(b), upper, transpose, unit, left);
  }
  static Pair backward(const Backprop& back, const Tensor& a, const Tensor& out, const Geometry& b, bool upper,
                       bool transpose, bool unit, bool left);

  static constexpr std::array<int64_t, 2> core_axes{2, 2};
  static Tensor tangent(const Tangents& d, const Tensor& out, const Tensor& a, const Tensor& /*b*/, bool upper,
                        bool transpose, bool unit, bool left) {
    const FullPrecision guard;
    const Tensor moved = through(d[0], [&](const Tensor& t) {
      const Tensor da = read_part(t, upper, unit);
      return left ? torchops::matmul(da, out, transpose) : torchops::matmul(out, da, false, transpose);
    });
    return call<TriangularSolve>(a, minus(d[1], moved), upper, transpose, unit, left);
  }

  static Verdict verdict(CallSite& site, const Tensor& a, const Tensor& b, bool /*upper*/, bool /*transpose*/,
                         bool /*unit*/, bool left) {
    return system_verdict(site, a, b, left);
  }
  // Torch stores the result by rows if the matrices are a conjugate view that is stored by columns.
  static Tensor substitute(const CallSite& /*site*/, const Tensor& a, const Tensor& b, bool upper, bool transpose,
                           bool unit, bool left) {
    Tensor out = call<TriangularSolve>(a, b, upper, transpose, unit, left);
    if (!a.is_conj()) return out;
    at::DimVector sizes(out.sizes());
    sizes.back() = sizes[sizes.size() - 2] = a.size(-1);
    return a.expand(sizes).mT().is_contiguous() ? out.contiguous() : out;
  }
  static auto from_linalg(const Tensor& a, const Tensor& b, bool upper, bool left, bool unit) {
    return std::tuple(a, b, upper, false, unit, left);
  }
  static std::vector<Rule> replaces();
};

// torch.triangular_solve, which also returns a copy of the matrices, broadcast and stored by columns.
struct LegacySolve {
  static auto arguments(const Tensor& b, const Tensor& a, bool upper, bool transpose, bool unit) {
    return std::tuple(a, b, upper, transpose, unit, true);
  }
  static constexpr auto verdict = TriangularSolve::verdict;
  static Pair substitute(const CallSite& /*site*/, const Tensor& a, const Tensor& b, bool upper, bool transpose,
                         bool unit, bool left) {
    const Tensor out = call<TriangularSolve>(a, b, upper, transpose, unit, left);
    SizeVector sizes = out.sym_sizes().vec();
    sizes.back() = a.size(-1);
    return {out, empty_by_columns(sizes, a.options()).copy_(a)};
  }
};

std::vector<Rule> TriangularSolve::replaces() {
  return {rule<TriangularSolve, from_linalg>("solve_triangular", "linalg_solve_triangular", Keys::both),
          rule<LegacySolve, LegacySolve::arguments>(name, name, Keys::both)};
}

// The checks of both gradient operators.
void check_triangular_solution(const char* op, const Tensor& a, Sizes b_sizes, bool left, const OptionalTensor& out,
                               const Tensor& g) {
  const SizeVector sizes = solution_sizes(op, a, b_sizes, left);
  for (const auto& [label, t] : {std::pair("out_grad", g), std::pair("out", out.value_or(g))}) {
    check_alike(op, label, t, "a", a);
    check_sizes(op, label, t, "the solution", sizes);
  }
}

// da if the solution is given, and db if `wants_db`. b's values are not needed.
struct TriangularGradients : Operator {
  static constexpr const char* name = "_triangular_solve_grad";
  static constexpr const char* schema =
      "(Tensor a, Tensor? out, Tensor out_grad, SymInt[] b_sizes, SymInt[] db_strides, bool wants_db, bool upper, bool "
      "transpose, bool unitriangular, bool left) -> (Tensor, Tensor)";
  static constexpr bool reads_lazy_views = true;

  static Pair kernel(const Tensor& a, const OptionalTensor& out, const Tensor& g, Sizes b_sizes, Sizes db_strides,
                     bool wants_db, bool upper, bool transpose, bool unit, bool left) {
    check_dense(name, "db_strides", b_sizes, db_strides);
    check_triangular_solution(name, a, b_sizes, left, out, g);
    const Variant v{upper, transpose, unit, left};
    Tensor da;
    Tensor db;
    if (out) da = at::empty_strided_symint(a.sym_sizes(), dense_strides(a), g.options());
    if (wants_db) db = at::empty_strided_symint(b_sizes, db_strides, g.options());
    if ((g.is_meta() && recording() == nullptr) || (!out && !wants_db)) return {da, db};
    if (g.numel() == 0) return {out ? da.zero_() : da, wants_db ? db.zero_() : db};

    Inputs inputs;
    const Tensor m = v.matrix(inputs.plain(a, /*keep_conj=*/true)).mT();
    const Tensor sides = inputs.plain(g);
    const Tensor y = out ? inputs.plain(*out) : Tensor();
    const Tensor dm = out ? working_copy_of(da) : Tensor();
    const bool summed = wants_db && db.numel() != g.numel();
    Tensor x;
    if (wants_db) x = summed ? at::empty(g.sizes(), sides.options()) : working_copy_of(db);
    solve_triangular_systems({.m = m,
                              .b = v.sides(sides),
                              .x = wants_db ? v.sides(x.expand(g.sizes())) : x,
                              .y = v.sides(y),
                              .dm = out ? v.matrix(dm).mT() : dm,
                              .upper = !v.matrix_is_upper(),
                              .unit = unit,
                              .conj = a.is_complex() && !m.is_conj()},
                             "db", inputs.copied_bytes);
    if (out) round_into(da, dm);
    if (wants_db) round_into(db, summed ? x.sum_to_size(db.sizes()) : x);
    return {da, db};
  }

  // In differentiable operators, which serves both torch.func and a second derivative.
  static Pair stock(const Tensor& a, const OptionalTensor& out, const Tensor& g, Sizes b_sizes, Sizes db_strides,
                    bool wants_db, bool upper, bool transpose, bool unit, bool left) {
    check_dense(name, "db_strides", b_sizes, db_strides);
    check_triangular_solution(name, a, b_sizes, left, out, g);
    const Variant v{upper, transpose, unit, left};
    const FullPrecision guard;
    const Tensor full = call<TriangularSolve>(a.conj(), g, upper, !transpose, unit, left);
    Tensor da;
    if (out) {
      const Tensor all =
          product_gradients({name, v.flips()}, a, v.sides(*out), {}, v.sides(full), {true, false, false})[0].neg();
      da = read_part(all, upper, unit);
    }
    const Tensor db = wants_db ? full.sum_to_size_symint(b_sizes) : Tensor();
    if (is_transformed(a, out, g)) return {da, db};
    return {out ? with_strides(da, dense_strides(a)) : da, wants_db ? with_strides(db, db_strides) : db};
  }
};

Pair TriangularSolve::backward(const Backprop& back, const Tensor& a, const Tensor& out, const Geometry& b, bool upper,
                               bool transpose, bool unit, bool left) {
  return call<TriangularGradients>(a, if_defined(only_if(back.wants(0), out)), back[0], Sizes(b.sizes),
                                   Sizes(b.strides), back.wants(1), upper, transpose, unit, left);
}

struct TriangularSolveGrad : Operator {
  static constexpr const char* name = "triangular_solve_grad";
  static constexpr const char* schema =
      "(Tensor a, Tensor b, Tensor out, Tensor out_grad, bool upper=True, bool transpose=False, bool "
      "unitriangular=False, bool[2] output_mask=[True, True], *, bool left=True) -> (Tensor, Tensor)";
  static constexpr Autograd autograd = Autograd::composite;
  static constexpr bool reads_lazy_views = true;
  static Pair kernel(const Tensor& a, const Tensor& b, const Tensor& out, const Tensor& out_grad, bool upper,
                     bool transpose, bool unit, std::array<bool, 2> mask, bool left) {
    check_alike(name, "a", a, "b", b);
    check_triangular_solution(name, a, b.sym_sizes(), left, out, out_grad);
    return call<TriangularGradients>(a, if_defined(mask[0] ? out : Tensor()), out_grad, b.sym_sizes(),
                                     Sizes(dense_strides(b)), mask[1], upper, transpose, unit, left);
  }
};

}  // namespace

SizeVector solution_sizes(const char* op, const Tensor& a, Sizes bs, bool left) {
  const Sizes as = a.sym_sizes();
  const auto operands = [&] { return c10::str("torchops.", op, ": a ", as, " and b ", bs); };
  TORCH_CHECK(a.dim() >= 2 && bs.size() >= 2, operands(), " must have at least 2 dimensions");
  TORCH_CHECK(is_blas_type(a.scalar_type()), operands(), " must be floating or complex, but they are ",
              a.scalar_type());
  TORCH_CHECK(same_sizes(a.sym_size(-1), a.sym_size(-2)), operands(), ": a must be batches of square matrices");
  TORCH_CHECK(same_sizes(a.sym_size(-1), bs[bs.size() - (left ? 2 : 1)]), operands(),
              " have incompatible shapes for the equation ", left ? "AX = B" : "XA = B");
  auto sizes = broadcast_sizes(as.slice(0, as.size() - 2), bs.slice(0, bs.size() - 2));
  TORCH_CHECK(sizes, operands(), " have batch axes that do not broadcast");
  sizes->insert(sizes->end(), bs.end() - 2, bs.end());
  return *std::move(sizes);
}

Tensor triangular_solve(const Tensor& a, const Tensor& b, bool upper, bool transpose, bool left, bool unit) {
  return call<TriangularSolve>(a, b, upper, transpose, unit, left);
}

Verdict system_verdict(const CallSite& site, const Tensor& a, const Tensor& b, bool left) {
  if (a.dim() < 2 || b.dim() < 2 || a.dtype() != b.dtype() || a.element_size() == 2) return kInvalid;
  const bool fits = a.size(-1) == a.size(-2) && a.size(-1) == b.size(left ? -2 : -1) &&
                    broadcast_sizes(a.sym_sizes().slice(0, a.dim() - 2), b.sym_sizes().slice(0, b.dim() - 2));
  return fits ? weigh_against_library(site, a, b) : kInvalid;
}

Verdict weigh_against_library(const CallSite& site, const Tensor& a, const Tensor& b) {
  // Torch's libraries work in place, so it copies the operands and lists their addresses first. Inductor reaches them
  // through the dispatcher, as it does us.
  constexpr int kStockPasses = 3;
  const Cost pass = Cost::of_pass(static_cast<double>(bytes_of(a) + bytes_of(b)), site.target(a));
  const Cost stock = kStockPasses * pass + Cost{.host = call_overhead(site.peer), .peak_bytes = bytes_of(a)};
  // A snapshot is made in the place of the copy that torch factors.
  return weigh(site, pass + Cost{.device = site.keeping.device, .peak_bytes = site.keeping.peak_bytes}, stock,
               "torch is slow on such matrices");
}

TORCH_LIBRARY_FRAGMENT(torchops, library) {
  define<TriangularSolve, TriangularGradients, TriangularSolveGrad>(library);
}

}  // namespace torchops
