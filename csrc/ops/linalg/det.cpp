// det, slogdet, logdet and their gradients.
#include "strided/linalg/small/routines/det.h"

#include <ATen/ops/complex.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/imag.h>
#include <ATen/ops/linalg_det.h>
#include <ATen/ops/linalg_slogdet.h>
#include <ATen/ops/real.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros_like.h>

#include "ops/compat/gradients.h"
#include "ops/linalg/cofactors.h"
#include "ops/support/snapshot.h"

namespace torchops {
namespace {

Sizes batch_of(const Tensor& a) { return a.sym_sizes().slice(0, a.dim() - 2); }

// Requires one number of this type for each matrix.
void check_per_matrix(const char* op, const char* name, const Tensor& t, const Tensor& a, at::ScalarType type) {
  TORCH_CHECK(t.scalar_type() == type && t.device() == a.device(), "torchops.", op, ": ", name, " must be ", type,
              " on ", a.device(), ", but it is ", t.scalar_type(), " on ", t.device());
  check_sizes(op, name, t, "the batch", batch_of(a));
}

// weight * a^-H, times conj(det a) with kAdjugate. Undefined if there is no kernel.
Tensor weighted_inverse(const Tensor& a, const Tensor& weight, int options) {
  using R = small::DetGrad;
  Tensor da = at::empty_symint(a.sym_sizes(), a.options());
  if (!needs_plan(da)) return da;
  return only_if(SmallJob(routine_of<R>(), {{R::A, a.conj()}, {R::Weight, weight}, {R::X, da.mT()}}, options).run("da"),
                 da);
}

// Torch's backward reads the factors that it saved, and ours factors the matrices again.
Verdict determinant_verdict(CallSite& site, const Tensor& a) {
  if (a.dim() < 2 || a.size(-1) != a.size(-2)) return kInvalid;
  if (site.peer == Peer::inductor && site.differentiates(a)) site.keep(a, {});
  return decomposition_verdict(site, a, routine_of<small::Det>(), &routine_of<small::DetGrad>());
}

struct DetGrad : Operator {
  static constexpr const char* name = "det_grad";
  static constexpr const char* schema = "(Tensor a, Tensor out_grad) -> Tensor";

  static void check(const Tensor& a, const Tensor& g) {
    check_square(name, "a", a);
    check_per_matrix(name, "out_grad", g, a, a.scalar_type());
  }

  static Tensor kernel(const Tensor& a, const Tensor& g) {
    check(a, g);
    Tensor da = weighted_inverse(a, g, small::kAdjugate);
    return da.defined() ? da : scale_matrices(cofactors(a), g).contiguous();
  }

  static Tensor stock(const Tensor& a, const Tensor& g) {
    check(a, g);
    // If only g is foreign, a keeps the rules below, which are more accurate than the derivative of the formula.
    return scale_matrices(is_plain(a) && !is_torch_func_active() ? unscaled(a) : cofactors(a), g);
  }

  static Tensor unscaled(const Tensor& a) { return call<DetGrad>(a, a.new_ones_symint(batch_of(a))); }

  static Tensor mapped(const Tensor& a, const Tensor& g) {
    check(a, g);
    const Mapping mapping = mapping_of(a, g);
    if (!mapping.maps(a)) return scale_matrices(unscaled(a), g);
    const c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::FuncTorchBatched);
    const Tensor all = mapping.unwrap(a, a.dim());
    return mapping.wrap(call<DetGrad>(all, mapping.unwrap(g, g.dim()).expand_symint(batch_of(all))));
  }

  static auto saved(const Tensor& /*out*/, const Tensor& a, const Tensor& g) { return std::tuple(a, g); }
  static Pair backward(const Backprop& back, const Tensor& a, const Tensor& g) {
    return {back.wants(0) ? scale_matrices(cofactors_tangent(a, back[0]), g) : Tensor(),
            back.wants(1) ? trace_of_product(unscaled(a).mH(), back[0]) : Tensor()};
  }

  static Tensor tangent(const Tangents& d, const Tensor& /*out*/, const Tensor& a, const Tensor& g) {
    return plus(through(d[0], [&](const Tensor& da) { return scale_matrices(cofactors_tangent(a, da), g); }),
                through(d[1], [&](const Tensor& dg) { return call<DetGrad>(a, dg); }));
  }
};

struct Det : OnMatrices {
  static constexpr const char* name = "det";
  static constexpr const char* schema = "(Tensor a) -> Tensor";

  static Tensor kernel(const Tensor& a) {
    using R = small::Det;
    check_square(name, "a", a);
    Tensor out = at::empty_symint(batch_of(a), a.options());
    if (!needs_plan(a)) return a.is_meta() ? out : out.fill_(1);
    return SmallJob(routine_of<R>(), {{R::A, a}, {R::Value, out}}).run_or_record("out") ? out : out.copy_(stock(a));
  }

  static Tensor stock(const Tensor& a) { return at::linalg_det(a); }

  static auto saved(const Tensor& /*out*/, const Tensor& a) { return std::tuple(a); }
  static Tensor backward(const Backprop& back, const Tensor& a) {
    if (TORCH_GUARD_OR_FALSE(a.sym_numel().sym_eq(0)) && !empty_determinant_has_gradient()) return {};
    return call<DetGrad>(a, back[0]);
  }

  static Tensor tangent(const Tangents& d, const Tensor& /*out*/, const Tensor& a) {
    return trace_of_product(DetGrad::unscaled(a).mH(), d[0]);
  }

  static constexpr auto verdict = determinant_verdict;
  static Tensor substitute(const CallSite& /*site*/, const Tensor& a) {
    return call<Det>(is_differentiated(a) ? snapshot(a) : a);
  }
  // torch.det calls it.
  static std::vector<Rule> replaces() { return {rule<Det>(name, "linalg_det", Keys::transformed)}; }
};

struct SlogdetGrad : Operator {
  static constexpr const char* name = "slogdet_grad";
  static constexpr const char* schema =
      "(Tensor a, Tensor sign, Tensor logabsdet_grad, Tensor? sign_grad=None) -> Tensor";

  // The gradient is this times a^-H. Only a complex sign varies, and only along its circle.
  static Tensor weight(const Tensor& a, const Tensor& sign, const Tensor& g, const OptionalTensor& sign_grad) {
    check_square(name, "a", a);
    check_per_matrix(name, "sign", sign, a, a.scalar_type());
    check_per_matrix(name, "logabsdet_grad", g, a, c10::toRealValueType(a.scalar_type()));
    if (sign_grad) check_per_matrix(name, "sign_grad", *sign_grad, a, a.scalar_type());
    return a.is_complex() && sign_grad ? at::complex(g, at::imag(*sign_grad * sign.conj())) : g.to(a.scalar_type());
  }

  static Tensor kernel(const Tensor& a, const Tensor& sign, const Tensor& g, const OptionalTensor& sign_grad) {
    Tensor da = weighted_inverse(a, weight(a, sign, g, sign_grad), 0);
    return da.defined() ? da : stock(a, sign, g, sign_grad).contiguous();
  }

  static Tensor stock(const Tensor& a, const Tensor& sign, const Tensor& g, const OptionalTensor& sign_grad) {
    const Tensor factors = weight(a, sign, g, sign_grad);
    const FullPrecision guard;
    return scale_matrices(inverse_of(a).mH(), factors);
  }
};

struct Slogdet : OnMatrices {
  static constexpr const char* name = "slogdet";
  static constexpr const char* schema = "(Tensor a) -> (Tensor sign, Tensor logabsdet)";

  static Pair kernel(const Tensor& a) {
    using R = small::Det;
    check_square(name, "a", a);
    const Tensor sign = at::empty_symint(batch_of(a), a.options());
    const Tensor log = at::empty_symint(batch_of(a), a.options().dtype(c10::toRealValueType(a.scalar_type())));
    if (!needs_plan(a)) return a.is_meta() ? Pair{sign, log} : Pair{sign.fill_(1), log.zero_()};
    if (SmallJob(routine_of<R>(), {{R::A, a}, {R::Sign, sign}, {R::LogAbs, log}}).run_or_record("out"))
      return {sign, log};
    const auto [own_sign, own_log] = stock(a);
    return {sign.copy_(own_sign), log.copy_(own_log)};
  }

  static Pair stock(const Tensor& a) { return at::linalg_slogdet(a); }

  static auto saved(const Pair& results, const Tensor& a) { return std::tuple(a, std::get<0>(results)); }
  static Tensor backward(const Backprop& back, const Tensor& a, const Tensor& sign) {
    if (!back[1].defined() && !a.is_complex()) return {};
    const Tensor g = back[1].defined() ? back[1] : at::zeros_like(sign, c10::toRealValueType(sign.scalar_type()));
    return call<SlogdetGrad>(a, sign, g, if_defined(back[0]));
  }

  static Pair tangent(const Tangents& d, const Pair& results, const Tensor& a) {
    const Tensor trace = trace_of_product(inverse_of(a), d[0]);
    const Tensor along = a.is_complex() ? at::real(trace) : trace;
    return {a.is_complex() ? (trace - along) * std::get<0>(results) : at::zeros_like(trace), along};
  }

  static constexpr auto verdict = determinant_verdict;
  static Pair substitute(const CallSite& /*site*/, const Tensor& a) {
    return call<Slogdet>(is_differentiated(a) ? snapshot(a) : a);
  }
  // torch.slogdet and torch.logdet call it.
  static std::vector<Rule> replaces() { return {rule<Slogdet>(name, "linalg_slogdet", Keys::transformed)}; }
};

struct Logdet : Operator {
  static constexpr const char* name = "logdet";
  static constexpr const char* schema = "(Tensor a) -> Tensor";
  static constexpr Autograd autograd = Autograd::decomposed;

  static Tensor kernel(const Tensor& a) {
    const auto [sign, log] = call<Slogdet>(a);
    return a.is_complex() ? sign.log() + log : at::where(sign.eq(-1), NAN, log);
  }

  static constexpr auto verdict = determinant_verdict;
};

}  // namespace

Tensor det_of(const Tensor& a) { return call<Det>(a); }

TORCH_LIBRARY_FRAGMENT(torchops, library) { define<Det, DetGrad, Slogdet, SlogdetGrad, Logdet>(library); }

}  // namespace torchops
