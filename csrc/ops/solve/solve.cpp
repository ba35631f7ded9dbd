// triangular_solve and its gradient.
#include "ops/solve/solve.h"

#include <ATen/Context.h>
#include <ATen/OpMathType.h>

#include "ops/products/product.h"
#include "ops/solve/substitute.h"
#include "ops/support/planning.h"

namespace torchops {
namespace {

using Pair = std::tuple<Tensor, Tensor>;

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

struct Solve {
  static constexpr const char* name = "triangular_solve";

  static Tensor kernel(const Tensor& a, const Tensor& b, bool upper, bool transpose, bool unit, bool left) {
    const Variant v{upper, transpose, unit, left};
    check_alike(name, "a", a, "b", b);
    Tensor out = empty_by_columns(solution_sizes(name, a, b.sym_sizes(), left), b.options());
    if (!needs_plan(out)) return out;
    Inputs inputs;
    const Tensor m = v.matrix(inputs.plain(a, /*keep_conj=*/true));
    const Tensor sides = v.sides(inputs.plain(b));
    const Tensor x = working_copy_of(out);
    substitute({m, sides, v.sides(x), {}, {}, v.matrix_is_upper(), unit, m.is_conj()}, "out", inputs.copied_bytes);
    round_into(out, x);
    return out;
  }

  static Tensor stock(const Tensor& a, const Tensor& b, bool upper, bool transpose, bool unit, bool left) {
    const at::ScalarType type = at::toOpMathType(b.scalar_type());
    return at::linalg_solve_triangular(transposed_if(transpose, a).to(type), b.to(type), upper != transpose, left, unit)
        .to(b.scalar_type());
  }

  static Tensor record(const Tensor& a, const Tensor& b, bool upper, bool transpose, bool unit, bool left);
};

// The checks of both gradient operators.
void check_solution(const char* op, const Tensor& a, Sizes b_sizes, bool left, const OptionalTensor& out,
                    const Tensor& g) {
  const SizeVector sizes = solution_sizes(op, a, b_sizes, left);
  for (const auto& [label, t] : {std::pair("out_grad", g), std::pair("out", out.value_or(g))}) {
    check_alike(op, label, t, "a", a);
    check_sizes(op, label, t, "the solution", sizes);
  }
}

// da if the solution is given, and db if `wants_db`. b's values are not needed.
struct BothGradients {
  static constexpr const char* name = "_triangular_solve_grad";

  static Pair kernel(const Tensor& a, const OptionalTensor& out, const Tensor& g, Sizes b_sizes, Sizes db_strides,
                     bool wants_db, bool upper, bool transpose, bool unit, bool left) {
    check_dense(name, "db_strides", b_sizes, db_strides);
    check_solution(name, a, b_sizes, left, out, g);
    const Variant v{upper, transpose, unit, left};
    Tensor da;
    Tensor db;
    if (out) da = at::empty_strided_symint(a.sym_sizes(), dense_strides(a), g.options());
    if (wants_db) db = at::empty_strided_symint(b_sizes, db_strides, g.options());
    if ((g.is_meta() && !explaining()) || (!out && !wants_db)) return {da, db};
    if (g.numel() == 0) return {out ? da.zero_() : da, wants_db ? db.zero_() : db};

    Inputs inputs;
    const Tensor m = v.matrix(inputs.plain(a, /*keep_conj=*/true)).mT();
    const Tensor sides = inputs.plain(g);
    const Tensor y = out ? inputs.plain(*out) : Tensor();
    const Tensor dm = out ? working_copy_of(da) : Tensor();
    const bool summed = wants_db && db.numel() != g.numel();
    Tensor x;
    if (wants_db) x = summed ? at::empty(g.sizes(), sides.options()) : working_copy_of(db);
    substitute({m, v.sides(sides), wants_db ? v.sides(x.expand(g.sizes())) : x, v.sides(y),
                out ? v.matrix(dm).mT() : dm, !v.matrix_is_upper(), unit, a.is_complex() && !m.is_conj()},
               "db", inputs.copied_bytes);
    if (out) round_into(da, dm);
    if (wants_db) round_into(db, summed ? x.sum_to_size(db.sizes()) : x);
    return {da, db};
  }

  // In differentiable operators, which serves both torch.func and a second derivative.
  static Pair stock(const Tensor& a, const OptionalTensor& out, const Tensor& g, Sizes b_sizes, Sizes db_strides,
                    bool wants_db, bool upper, bool transpose, bool unit, bool left) {
    check_dense(name, "db_strides", b_sizes, db_strides);
    check_solution(name, a, b_sizes, left, out, g);
    const Variant v{upper, transpose, unit, left};
    const at::NoTF32Guard full_precision;
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const Tensor full = call<Solve>(a.conj(), g, upper, !transpose, unit, left);
    Tensor da;
    if (out) {
      const Tensor all =
          product_gradients({name, v.flips()}, a, v.sides(*out), {}, v.sides(full), {true, false, false})[0].neg();
      da = upper ? all.triu(unit ? 1 : 0) : all.tril(unit ? -1 : 0);
    }
    const Tensor db = wants_db ? full.sum_to_size_symint(b_sizes) : Tensor();
    if (is_transformed(a, out, g)) return {da, db};
    return {out ? with_strides(da, dense_strides(a)) : da, wants_db ? with_strides(db, db_strides) : db};
  }

  static constexpr auto record = stock;
};

struct SolveFunction : torch::autograd::Function<SolveFunction> {
  static Tensor forward(AutogradContext* ctx, const Tensor& a, const Tensor& b, const Variant& v) {
    Tensor out = call_below_autograd<Solve>(a, b, v.upper, v.transpose, v.unit, v.left);
    ctx->set_materialize_grads(false);
    ctx->save_for_backward({a, a.requires_grad() ? out : Tensor()});
    blueprint_of(b).save(ctx, "b");
    ctx->saved_data["variant"] = std::vector<int64_t>{v.upper, v.transpose, v.unit, v.left};
    return out;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    if (!grads[0].defined()) return variable_list(3);
    const variable_list saved = saved_tensors(ctx);
    const Blueprint b = Blueprint::load(ctx, "b");
    const std::vector<int64_t> flags = ctx->saved_data["variant"].toIntVector();
    const auto [da, db] =
        call<BothGradients>(saved[0], if_defined(ctx->needs_input_grad(0) ? saved[1] : Tensor()),
                            strided_gradient(grads[0]), Sizes(b.sizes), Sizes(b.strides), ctx->needs_input_grad(1),
                            flags[0] != 0, flags[1] != 0, flags[2] != 0, flags[3] != 0);
    return {da, db, Tensor()};
  }
};

Tensor Solve::record(const Tensor& a, const Tensor& b, bool upper, bool transpose, bool unit, bool left) {
  return SolveFunction::apply(a, b, Variant{upper, transpose, unit, left});
}

struct SolveGrad {
  static constexpr const char* name = "triangular_solve_grad";
  static Pair kernel(const Tensor& a, const Tensor& b, const Tensor& out, const Tensor& out_grad, bool upper,
                     bool transpose, bool unit, std::array<bool, 2> mask, bool left) {
    check_alike(name, "a", a, "b", b);
    check_solution(name, a, b.sym_sizes(), left, out, out_grad);
    return call<BothGradients>(a, if_defined(mask[0] ? out : Tensor()), out_grad, b.sym_sizes(),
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

Tensor triangular_solve(const Tensor& a, const Tensor& b, bool upper, bool transpose, bool left) {
  return call<Solve>(a, b, upper, transpose, /*unitriangular=*/false, left);
}

TORCH_LIBRARY_FRAGMENT(torchops, library) {
  define<Solve>(library,
                "(Tensor a, Tensor b, bool upper=True, bool transpose=False, bool unitriangular=False, *, bool "
                "left=True) -> Tensor");
  define<BothGradients>(
      library,
      "(Tensor a, Tensor? out, Tensor out_grad, SymInt[] b_sizes, SymInt[] db_strides, bool wants_db, "
      "bool upper, bool transpose, bool unitriangular, bool left) -> (Tensor, Tensor)");
  define_composite<SolveGrad>(
      library,
      "(Tensor a, Tensor b, Tensor out, Tensor out_grad, bool upper=True, bool transpose=False, "
      "bool unitriangular=False, bool[2] output_mask=[True, True], *, bool left=True) -> (Tensor, Tensor)");
  accept_lazy_views<Solve, BothGradients, SolveGrad>(library);
}

}  // namespace torchops
