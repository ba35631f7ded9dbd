// matrix_exp and its gradient.
#include "strided/linalg/small/routines/matrix_exp.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/linalg_matrix_exp.h>
#include <ATen/ops/zeros_like.h>

#include "ops/linalg/factor.h"

namespace torchops {
namespace {

// Half types are computed in float32.
Tensor widened(const Tensor& t) {
  return is_real_floating(t.scalar_type()) && t.element_size() == 2 ? t.to(at::kFloat) : t;
}

// Through the dispatcher.
Tensor exp_of(const Tensor& a);

struct MatrixExpGrad : Operator {
  static constexpr const char* name = "matrix_exp_grad";
  static constexpr const char* schema = "(Tensor a, Tensor out_grad) -> Tensor";

  static void check(const Tensor& a, const Tensor& g) {
    check_square(name, "a", widened(a));
    check_alike(name, "out_grad", g, "a", a);
    check_sizes(name, "out_grad", g, "a", a.sym_sizes());
  }

  static Tensor kernel(const Tensor& a, const Tensor& g) {
    using R = small::MatrixExpGrad;
    check(a, g);
    if (a.element_size() == 2) return kernel(widened(a), widened(g)).to(a.scalar_type());
    Tensor da = at::empty_symint(a.sym_sizes(), a.options());
    if (!needs_plan(da)) return da;
    if (a.size(-1) == 1) return a.is_meta() ? da : da.copy_(a.exp().conj() * g);
    if (SmallJob(routine_of<R>(), {{R::A, a.mH()}, {R::E, g}, {R::DA, da}}).run("da")) return da;
    da.reset();
    return stock(a, g).contiguous();
  }

  // The exponential of [[a^H, g], [0, a^H]] has the gradient in g's place. It is linear in g, which is scaled so that
  // it causes no more squarings than a does.
  static Tensor stock(const Tensor& a, const Tensor& g) {
    check(a, g);
    const FullPrecision guard;
    const Tensor size = g.detach().abs().sum(-2, true).mean(-1, true);
    const Tensor scale = size.masked_fill(size.eq(0), 1);
    const Tensor blocks = at::cat({at::cat({a.mH(), g / scale}, -1), at::cat({at::zeros_like(a), a.mH()}, -1)}, -2);
    return exp_of(blocks).slice_symint(-2, 0, a.sym_size(-1)).slice_symint(-1, a.sym_size(-1)) * scale;
  }
};

struct MatrixExp : OnMatrices {
  static constexpr const char* name = "matrix_exp";
  static constexpr const char* schema = "(Tensor a) -> Tensor";

  static Tensor kernel(const Tensor& given) {
    using R = small::MatrixExp;
    const Tensor a = widened(given);
    check_square(name, "a", a);
    Tensor out = at::empty_symint(a.sym_sizes(), a.options());
    if (!needs_plan(out) || (a.is_meta() && a.size(-1) == 1)) return out.to(given.scalar_type());
    // Only the exponential of a number is defined at infinity.
    if (a.size(-1) == 1) return out.copy_(a).exp_().to(given.scalar_type());
    if (SmallJob(routine_of<R>(), {{R::A, a}, {R::X, out}}).run_or_record("out")) return out.to(given.scalar_type());
    out.reset();
    const FullPrecision guard;
    return stock(a).contiguous().to(given.scalar_type());
  }

  // Torch fails on batch axes that it cannot view as one.
  static Tensor stock(const Tensor& a) { return at::linalg_matrix_exp(a.contiguous()); }

  static auto saved(const Tensor& /*out*/, const Tensor& a) { return std::tuple(a); }
  static Tensor backward(const Backprop& back, const Tensor& a) { return call<MatrixExpGrad>(a, back[0]); }

  static Tensor tangent(const Tangents& d, const Tensor& /*out*/, const Tensor& a) {
    return call<MatrixExpGrad>(a.mH(), d[0]);
  }

  static Verdict verdict(CallSite& site, const Tensor& a) {
    if (a.dim() < 2 || a.size(-1) != a.size(-2)) return kInvalid;
    if (a.size(-1) == 1) return kNothingToGain;
    if (a.element_size() == 2) return {Verdict::Outcome::required, "torch can give NaN in half types"};
    return decomposition_verdict(site, a, routine_of<small::MatrixExp>(), &routine_of<small::MatrixExpGrad>());
  }
  // torch.matrix_exp calls it.
  static std::vector<Rule> replaces() { return {rule<MatrixExp>(name, "linalg_matrix_exp", Keys::both)}; }
};

Tensor exp_of(const Tensor& a) { return call<MatrixExp>(a); }

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchops, library) { define<MatrixExp, MatrixExpGrad>(library); }

}  // namespace torchops
