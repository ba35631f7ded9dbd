// eigh, eigvalsh and their gradient.
#include "strided/linalg/small/routines/eigh.h"

#include <ATen/ops/_linalg_eigh.h>
#include <ATen/ops/empty.h>

#include "ops/spectral/eigen_grad.h"

namespace torchops {
namespace {

using EighGrad = EigenGrad<small::EighGrad, /*kHermitian=*/true>;

struct Eigh : OnMatrices {
  static constexpr const char* name = "eigh";
  static constexpr const char* schema =
      "(Tensor a, str UPLO=\"L\", bool compute_v=True) -> (Tensor eigenvalues, Tensor eigenvectors)";
  static constexpr Autocast autocast = Autocast::float32_on_cpu;

  static bool is_upper(std::string_view uplo) { return uplo == "U" || uplo == "u"; }
  static bool is_triangle(std::string_view uplo) { return is_upper(uplo) || uplo == "L" || uplo == "l"; }

  static Pair kernel(const Tensor& a, std::string_view uplo, bool compute_v) {
    using R = small::Eigh;
    check_square(name, "a", a);
    TORCH_CHECK(is_triangle(uplo), "torchops.eigh: UPLO must be 'L' or 'U', but it is '", uplo, "'");
    const Tensor values = at::empty_symint(with_batch_of(a, {a.sym_size(-1)}), real_options(a));
    Tensor vectors = compute_v ? empty_by_columns(a.sym_sizes(), a.options()) : a.new_empty({0});
    if (!needs_plan(a)) return {values, vectors};
    const Tensor status = status_for(a);
    const SmallJob job(routine_of<R>(), {{R::A, adjoint_if(is_upper(uplo), a)},
                                         {R::Values, values},
                                         {R::Vectors, adjoint_if(true, only_if(compute_v, vectors))},
                                         {R::Info, status}});
    if (!job.run_or_record("out")) return stock(a, uplo, compute_v);
    check_status(status, a, "linalg.eigh", [&](const Tensor& failed) { stock(failed, uplo, compute_v); });
    return {values, vectors};
  }

  static Pair stock(const Tensor& a, std::string_view uplo, bool compute_v) {
    return at::_linalg_eigh(a, uplo, compute_v);
  }

  static auto saved(const Pair& results, const Tensor& /*a*/, std::string_view /*uplo*/, bool /*compute_v*/) {
    return results;
  }
  static Tensor backward(const Backprop& back, const Tensor& values, const Tensor& vectors) {
    TORCH_CHECK(vectors.dim() > 1, "torchops.eigh: the gradient needs the vectors, but compute_v was False");
    return call<EighGrad>(values, vectors, if_defined(back[0]), if_defined(back[1]));
  }

  static Pair tangent(const Tangents& d, const Pair& results, const Tensor& /*a*/, std::string_view /*uplo*/,
                      bool /*compute_v*/) {
    return eigen_tangents(name, results, d[0], /*hermitian=*/true);
  }

  static Verdict judge(const CallSite& site, const Tensor& a, std::string_view uplo, Answer answer) {
    if (a.dim() < 2 || a.size(-1) != a.size(-2) || !is_triangle(uplo)) return kInvalid;
    return spectral_verdict(site, a, routine_of<small::Eigh>(), answer);
  }
  static Verdict verdict(CallSite& site, const Tensor& a, std::string_view uplo, bool compute_v) {
    return judge(site, a, uplo, compute_v ? Answer::one_of_many : Answer::unique);
  }
  // linalg.eigh calls it.
  static std::vector<Rule> replaces() { return {rule<Eigh>(name, "_linalg_eigh", Keys::both)}; }
};

struct Eigvalsh : Operator {
  static constexpr const char* name = "eigvalsh";
  static constexpr const char* schema = "(Tensor a, str UPLO=\"L\") -> Tensor";
  static constexpr Autograd autograd = Autograd::decomposed;

  static Tensor kernel(const Tensor& a, std::string_view uplo) {
    return std::get<0>(call<Eigh>(a, uplo, may_be_differentiated(a)));
  }

  static Verdict verdict(CallSite& site, const Tensor& a, std::string_view uplo) {
    return Eigh::judge(site, a, uplo, Answer::unique);
  }
  static std::vector<Rule> replaces() { return {rule<Eigvalsh>(name, "linalg_eigvalsh", Keys::composite)}; }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchops, library) { define<Eigh, EighGrad, Eigvalsh>(library); }

}  // namespace torchops
