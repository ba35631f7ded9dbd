// lstsq and its gradient.
#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/linalg_lstsq.h>
#include <ATen/ops/real.h>

#include "ops/spectral/pinv.h"
#include "ops/spectral/spectral.h"
#include "strided/linalg/small/routines/pinv.h"
#include "strided/linalg/small/routines/qr.h"

namespace torchops {
namespace {

// a x = b, where b has a vector for each matrix, or is matrices whose batch broadcasts with a's.
struct LeastSquares {
  const Tensor &a, &b;

  bool has_vectors() const { return b.dim() == a.dim() - 1; }
  Tensor as_matrices(const Tensor& t) const { return has_vectors() ? t.unsqueeze(-1) : t; }

  // Of x as matrices, or nothing if the operands do not agree.
  std::optional<SizeVector> solution_sizes() const {
    if (a.dim() < 2 || a.scalar_type() != b.scalar_type() || a.device() != b.device()) return std::nullopt;
    if (has_vectors()) {
      const bool agree = same_sizes(b.sym_sizes(), a.sym_sizes().slice(0, b.dim()));
      return agree ? std::optional(with_batch_of(a, {a.sym_size(-1), 1})) : std::nullopt;
    }
    if (b.dim() != a.dim() || a.sym_size(-2) != b.sym_size(-2)) return std::nullopt;
    std::optional<SizeVector> sizes = broadcast_sizes(with_batch_of(a, {}), with_batch_of(b, {}));
    if (sizes) sizes->insert(sizes->end(), {a.sym_size(-1), b.sym_size(-1)});
    return sizes;
  }

  SizeVector checked_sizes(const char* op) const {
    check_matrices(op, "a", a);
    check_alike(op, "b", b, "a", a);
    const std::optional<SizeVector> sizes = solution_sizes();
    TORCH_CHECK(sizes, "torchops.", op, ": b ", b.sym_sizes(), " must have a vector for each matrix of a ",
                a.sym_sizes(), ", or as many axes and rows as a and a batch that broadcasts with a's");
    return *sizes;
  }
};

// As in torch, it is the gradient of pinv(a) b.
struct LstsqGrad : Operator {
  static constexpr const char* name = "lstsq_grad";
  static constexpr const char* schema =
      "(Tensor a, Tensor b, Tensor out_grad, bool[2] output_mask=[True, True]) -> (Tensor da, Tensor db)";
  static constexpr Autograd autograd = Autograd::decomposed;

  static Pair kernel(const Tensor& a, const Tensor& b, const Tensor& out_grad, std::array<bool, 2> wanted) {
    const LeastSquares system{a, b};
    const SizeVector sizes = system.checked_sizes(name);
    check_given(name, "out_grad", out_grad, a.options(), Sizes(sizes).slice(0, b.dim()));
    const FullPrecision guard;
    const Tensor inverse = torchops::pinv(a);
    const Tensor g = system.as_matrices(out_grad);
    Tensor db;
    if (wanted[1]) db = torchops::matmul(inverse.mH(), g);
    if (wanted[1]) db = system.has_vectors() ? db.squeeze(-1) : at::sum_to(db, b.sym_sizes());
    return {wanted[0] ? pinv_grad(a, inverse, outer_sum(g, system.as_matrices(b), inverse)) : Tensor(), db};
  }
};

struct LstsqSolution : Operator {
  static constexpr const char* name = "_lstsq";
  static constexpr const char* schema = "(Tensor a, Tensor b, bool least_norm) -> Tensor";

  // As gels has it, for a matrix of full rank.
  static Tensor by_qr(const Tensor& a, const Tensor& b, bool tall) {
    const FullPrecision guard;
    const auto [q, r] = reduced_qr(adjoint_if(!tall, a));
    if (tall) return torchops::triangular_solve(r, torchops::matmul(q.mH(), b), /*upper=*/true, /*transpose=*/false);
    return torchops::matmul(q, torchops::triangular_solve(r.conj(), b, /*upper=*/true, /*transpose=*/true));
  }

  static Tensor kernel(const Tensor& a, const Tensor& b, bool least_norm) {
    using R = small::Lstsq;
    const LeastSquares system{a, b};
    const SizeVector sizes = system.checked_sizes("lstsq");
    // LAPACK leaves the solution in the place of the right-hand sides, and torch keeps those strides.
    SizeVector padded = sizes;
    padded.end()[-2] = a.sym_size(-2).max(a.sym_size(-1));
    Tensor x = at::empty_strided_symint(Sizes(sizes).slice(0, b.dim()),
                                        Sizes(strides_by_columns(padded)).slice(0, b.dim()), a.options());
    if (!needs_plan(x)) return x;
    if (a.numel() == 0) return x.zero_();
    const bool tall = a.size(-2) >= a.size(-1);
    if (!least_norm) {
      const Tensor solution = by_qr(a, system.as_matrices(b), tall);
      issue(x, [&](Stream /*stream*/) { system.as_matrices(x).copy_(solution); });
      return x;
    }
    const SmallJob job(routine_of<R>(), {{R::A, adjoint_if(tall, a)},
                                         {tall ? R::LongB : R::ShortB, system.as_matrices(b)},
                                         {tall ? R::ShortX : R::LongX, system.as_matrices(x)}});
    return job.run_or_record("out") ? x : x.copy_(stock(a, b, least_norm));
  }

  static Tensor stock(const Tensor& a, const Tensor& b, bool /*least_norm*/) {
    return std::get<0>(at::linalg_lstsq(a, b, {}, "gels"));
  }

  static auto saved(const Tensor& /*out*/, const Tensor& a, const Tensor& b, bool /*least_norm*/) {
    return std::tuple(a, b);
  }
  static Pair backward(const Backprop& back, const Tensor& a, const Tensor& b) {
    return LstsqGrad::kernel(a, b, back[0], {back.wants(0), back.wants(1)});
  }
};

// Only the driver "gels" is ours, which is the only one on a GPU. It ignores rcond, and reports no rank or values.
struct Lstsq : Operator {
  using Results = std::tuple<Tensor, Tensor, Tensor, Tensor>;
  using Driver = std::optional<std::string_view>;

  static constexpr const char* name = "lstsq";
  static constexpr const char* schema =
      "(Tensor a, Tensor b, float? rcond=None, *, str? driver=None, bool least_norm=True) -> "
      "(Tensor solution, Tensor residuals, Tensor rank, Tensor singular_values)";
  static constexpr Autograd autograd = Autograd::decomposed;
  static constexpr Autocast autocast = Autocast::float32_on_cpu;

  static bool is_gels(Driver driver, at::Device device) { return driver ? *driver == "gels" : !device.is_cpu(); }

  static Results kernel(const Tensor& a, const Tensor& b, std::optional<double> rcond, Driver driver, bool least_norm) {
    if (!is_gels(driver, a.device()) || needs_stock(a, b)) return at::linalg_lstsq(a, b, rcond, driver);
    const LeastSquares system{a, b};
    const Tensor x = call<LstsqSolution>(a, b, least_norm);
    Tensor residuals = at::empty({0}, real_options(a));
    if (a.sym_size(-2) > a.sym_size(-1)) {
      const FullPrecision guard;
      const Tensor errors = torchops::matmul(a, system.as_matrices(x)) - system.as_matrices(b);
      residuals = (a.is_complex() ? errors.abs() : errors).square().sum(-2);
    } else if (needs_graph(x)) {
      residuals = at::real(x).slice(-1, 0, 0).flatten().clone();  // torch's can be differentiated too
    }
    return {x, residuals, a.new_empty({0}, at::kLong), at::empty({0}, real_options(a))};
  }

  static Verdict verdict(CallSite& site, const Tensor& a, const Tensor& b, std::optional<double> /*rcond*/,
                         Driver driver, bool /*least_norm*/) {
    if (!LeastSquares{a, b}.solution_sizes()) return kInvalid;
    if (!is_gels(driver, site.device)) return declined("only the driver gels is ours");
    if (!site.target(a).cuda) return kNothingToGain;
    return decomposition_verdict(site, is_tall(a) ? a : meta_twin(a).mT(), routine_of<small::Qr>());
  }

  // QR solves some systems whose singular values say that they are singular, such as one with a heavily weighted row.
  // So the switch computes as torch does.
  static auto as_torch(const Tensor& a, const Tensor& b, std::optional<double> rcond, Driver driver) {
    return std::tuple(a, b, rcond, driver, false);
  }
  static std::vector<Rule> replaces() { return {rule<Lstsq, as_torch>(name, "linalg_lstsq", Keys::autograd)}; }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchops, library) { define<Lstsq, LstsqSolution, LstsqGrad>(library); }

}  // namespace torchops
