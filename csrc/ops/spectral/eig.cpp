// eig, eigvals and their gradient.
#include "strided/linalg/small/routines/eig.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/imag.h>
#include <ATen/ops/linalg_eig.h>
#include <ATen/ops/linalg_eigvals.h>
#include <ATen/ops/real.h>

#include "ops/spectral/eigen_grad.h"

namespace torchops {
namespace {

// The result is complex. A real matrix's gradient is its real part.
using EigGrad = EigenGrad<small::EigGrad, /*kHermitian=*/false>;

// A Meta kernel cannot see the device, on which the layout of the vectors depends, so it is told.
struct LaidOutEig : OnMatrices {
  static constexpr const char* name = "_eig";
  static constexpr const char* schema = "(Tensor a, bool compute_v, bool by_rows) -> (Tensor, Tensor)";
  static constexpr Autocast autocast = Autocast::float32_on_cpu;

  static Pair kernel(const Tensor& a, bool compute_v, bool by_rows) {
    using R = small::Eig;
    check_square("eig", "a", a);
    const at::TensorOptions complex = a.options().dtype(c10::toComplexType(a.scalar_type()));
    const Tensor values = at::empty_symint(with_batch_of(a, {a.sym_size(-1)}), complex);
    const Tensor vectors = !compute_v ? at::empty({0}, complex)
                           : by_rows  ? at::empty_symint(a.sym_sizes(), complex)
                                      : empty_by_columns(a.sym_sizes(), complex);
    if (!needs_plan(a)) return {values, vectors};
    const Tensor status = status_for(a);
    const bool in_parts = compute_v && !a.is_complex();
    const SmallJob job(routine_of<R>(),
                       {{R::A, a},
                        {R::Values, values},
                        {R::First, in_parts ? at::real(vectors).mT() : adjoint_if(true, only_if(compute_v, vectors))},
                        {R::Second, in_parts ? at::imag(vectors).mT() : Tensor()},
                        {R::Info, status}});
    if (!job.run_or_record("out")) {
      if (!compute_v) return {values_by_library(a), vectors};
      const auto [own_values, own_vectors] = stock(a, compute_v, by_rows);
      return {own_values, with_strides(own_vectors, vectors.sym_strides())};
    }
    check_status(status, a, "linalg.eig", [&](const Tensor& failed) {
      if (compute_v) stock(failed, compute_v, by_rows);
    });
    return {values, vectors};
  }

  // Torch's eigvals does not check its matrices, and LAPACK can crash on one that is not finite.
  static Tensor values_by_library(const Tensor& a) {
    const Tensor spoiled = a.isfinite().flatten(-2).all(-1, /*keepdim=*/true).logical_not();
    return at::linalg_eigvals(a.masked_fill(spoiled.unsqueeze(-1), 0)).masked_fill_(spoiled, NAN);
  }

  // On CUDA, torch 2.11 overwrites matrices that are stored by columns.
  static Pair stock(const Tensor& a, bool compute_v, bool /*by_rows*/) {
    if (compute_v) return at::linalg_eig(a.clone());
    const Tensor values = at::linalg_eigvals(a.clone());
    return {values, values.new_empty({0})};
  }

  static auto saved(const Pair& results, const Tensor& a, bool /*compute_v*/, bool /*by_rows*/) {
    return std::tuple(std::get<0>(results), std::get<1>(results), a.is_complex());
  }
  static Tensor backward(const Backprop& back, const Tensor& values, const Tensor& vectors, bool is_complex) {
    TORCH_CHECK(vectors.dim() > 1, "torchops.eig: the gradient needs the vectors, but compute_v was False");
    const Tensor da = call<EigGrad>(values, vectors, if_defined(back[0]), if_defined(back[1]));
    return is_complex ? da : at::real(da);
  }

  static Pair tangent(const Tangents& d, const Pair& results, const Tensor& /*a*/, bool /*compute_v*/,
                      bool /*by_rows*/) {
    return eigen_tangents("eig", results, d[0], /*hermitian=*/false);
  }
};

Verdict eig_verdict(CallSite& site, const Tensor& a) {
  if (a.dim() < 2 || a.size(-1) != a.size(-2)) return kInvalid;
  constexpr int64_t kMostAlone = 32;
  return spectral_verdict(site, a, routine_of<small::Eig>(), Answer::one_of_many, kMostAlone);
}

struct Eig : Operator {
  static constexpr const char* name = "eig";
  static constexpr const char* schema = "(Tensor a) -> (Tensor eigenvalues, Tensor eigenvectors)";
  static constexpr Autograd autograd = Autograd::decomposed;

  static Pair kernel(const Tensor& a) { return call<LaidOutEig>(a, true, a.is_cuda()); }

  static constexpr auto verdict = eig_verdict;
  static std::vector<Rule> replaces() { return {rule<Eig>(name, "linalg_eig", Keys::both)}; }
};

struct Eigvals : Operator {
  static constexpr const char* name = "eigvals";
  static constexpr const char* schema = "(Tensor a) -> Tensor";
  static constexpr Autograd autograd = Autograd::decomposed;

  static Tensor kernel(const Tensor& a) { return std::get<0>(call<LaidOutEig>(a, may_be_differentiated(a), false)); }

  static constexpr auto verdict = eig_verdict;
  static std::vector<Rule> replaces() { return {rule<Eigvals>(name, "linalg_eigvals", Keys::composite)}; }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchops, library) { define<Eig, Eigvals, LaidOutEig, EigGrad>(library); }

}  // namespace torchops
