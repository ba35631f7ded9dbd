// lstsq and its gradient.
#include "strided/linalg/small/routines/lstsq.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/_unsafe_view.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/eye.h>
#include <ATen/ops/linalg_lstsq.h>
#include <ATen/ops/linalg_matrix_norm.h>
#include <ATen/ops/linalg_pinv.h>
#include <ATen/ops/linalg_qr.h>
#include <ATen/ops/linalg_solve_triangular.h>
#include <ATen/ops/real.h>
#include <ATen/ops/where.h>

#include "ops/einsum/contraction.h"
#include "ops/spectral/pinv.h"
#include "ops/spectral/spectral.h"
#include "strided/linalg/small/routines/pinv.h"

namespace torchops {
namespace {

// a x = b, where b has a vector for each matrix, or is matrices whose batch broadcasts with a's.
struct LeastSquares {
  const Tensor &a, &b;

  bool has_vectors() const { return b.dim() == a.dim() - 1; }
  Tensor as_matrices(const Tensor& t) const { return has_vectors() ? t.unsqueeze(-1) : t; }
  Tensor as_given(const Tensor& t) const { return has_vectors() ? t.squeeze(-1) : t; }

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

  static void check(const LeastSquares& system, const Tensor& out_grad) {
    const SizeVector sizes = system.checked_sizes(name);
    check_given(name, "out_grad", out_grad, system.a.options(), Sizes(sizes).slice(0, system.b.dim()));
  }

  // One kernel finds the pseudoinverse and another both gradients. False if they cannot take these operands.
  static bool run_fused(const LeastSquares& system, const Tensor& out_grad, const Tensor& da, const Tensor& db) {
    using R = small::LstsqGrad;
    const Tensor& a = system.a;
    const Tensor b = system.as_matrices(system.b);
    if (a.numel() == 0 || b.numel() == 0 || b.size(-1) > small::kMostFusedColumns ||
        !same_sizes(with_batch_of(a, {}), with_batch_of(b, {})))
      return false;
    const Tensor inverse = at::empty(a.mT().sizes(), a.options());
    const bool tall = is_tall(a);
    const SmallJob invert(routine_of<small::Pinv>(),
                          {{small::Pinv::A, adjoint_if(tall, a)}, {small::Pinv::X, adjoint_if(!tall, inverse)}});
    const SmallJob job(routine_of<R>(), {{R::A, a.mH()},
                                         {R::P, inverse},
                                         {R::B, b},
                                         {R::DX, system.as_matrices(out_grad)},
                                         {R::DA, adjoint_if(true, da)},
                                         {R::DB, db.defined() ? system.as_matrices(db) : db}});
    return job.has_kernel() && invert.run("pinv") &&
           job.run(da.defined() ? "da" : "db", da.defined() && db.defined() ? "db" : nullptr);
  }

  static Pair kernel(const Tensor& a, const Tensor& b, const Tensor& out_grad, std::array<bool, 2> wanted) {
    const LeastSquares system{a, b};
    check(system, out_grad);
    const auto like = [](bool needed, const Tensor& t) {
      return needed ? at::empty_symint(t.sym_sizes(), t.options()) : Tensor();
    };
    const Tensor da = like(wanted[0], a), db = like(wanted[1], b);
    if (!(wanted[0] && needs_plan(da)) && !(wanted[1] && needs_plan(db))) return {da, db};
    if (run_fused(system, out_grad, da, db)) return {da, db};
    const auto [of_a, of_b] = stock(a, b, out_grad, wanted);
    return {wanted[0] ? da.copy_(of_a) : da, wanted[1] ? db.copy_(of_b) : db};
  }

  static Pair stock(const Tensor& a, const Tensor& b, const Tensor& out_grad, std::array<bool, 2> wanted) {
    const LeastSquares system{a, b};
    check(system, out_grad);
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
    const SmallJob job(routine_of<R>(),
                       {{R::A, adjoint_if(tall, a)},
                        {tall ? R::LongB : R::ShortB, system.as_matrices(b)},
                        {tall ? R::ShortX : R::LongX, system.as_matrices(x)}},
                       least_norm ? 0 : R::kFullRank);
    if (job.run_or_record("out")) return x;
    return x.copy_(least_norm ? system.as_given(of_least_norm(a, system.as_matrices(b))) : stock(a, b, least_norm));
  }

  // For matrices that the kernel does not take. Their rank is judged as it would judge it.
  static Tensor of_least_norm(const Tensor& a, const Tensor& b) {
    const FullPrecision guard;
    const Tensor r = std::get<1>(at::linalg_qr(adjoint_if(a.size(-2) < a.size(-1), a), "r"));
    const Tensor scaled = r / r.abs().amax(-2, /*keepdim=*/true);
    const Tensor inverse = at::linalg_solve_triangular(scaled, at::eye(r.size(-1), r.options()), /*upper=*/true);
    const Tensor condition = at::linalg_matrix_norm(scaled) * at::linalg_matrix_norm(inverse);
    const double noise = c10::toRealValueType(a.scalar_type()) == at::kFloat ? small::Lstsq::kNoise<float>
                                                                             : small::Lstsq::kNoise<double>;
    const Tensor singular = condition.lt(1 / noise).logical_not().logical_and(a.isfinite().flatten(-2).all(-1));
    if (!singular.any().item<bool>()) return stock(a, b, false);
    const Tensor mask = singular.unsqueeze(-1).unsqueeze(-1);
    return at::where(mask, torchops::matmul(at::linalg_pinv(at::where(mask, a, 0), noise), b),
                     stock(at::where(mask, at::eye(a.size(-2), a.size(-1), a.options()), a), b, false));
  }

  static Tensor stock(const Tensor& a, const Tensor& b, bool /*least_norm*/) {
    return std::get<0>(at::linalg_lstsq(a, b, {}, "gels"));
  }

  static auto saved(const Tensor& /*out*/, const Tensor& a, const Tensor& b, bool /*least_norm*/) {
    return std::tuple(a, b);
  }
  static Pair backward(const Backprop& back, const Tensor& a, const Tensor& b) {
    return call<LstsqGrad>(a, b, back[0], std::array{back.wants(0), back.wants(1)});
  }

  static Tensor mapped(const Tensor& a, const Tensor& b, bool least_norm) {
    const LeastSquares system{a, b};
    system.checked_sizes("lstsq");
    return system.as_given(call_mapped<LstsqSolution>({2, 2}, a, system.as_matrices(b), least_norm));
  }

  static Tensor tangent(const Tangents& d, const Tensor& /*out*/, const Tensor& a, const Tensor& b,
                        bool /*least_norm*/) {
    const LeastSquares system{a, b};
    const FullPrecision guard;
    const Tensor inverse = torchops::pinv(a);
    const auto by_a = [&](const Tensor& da) {
      return torchops::matmul(pinv_grad(a.mH(), inverse.mH(), da), system.as_matrices(b));
    };
    const auto by_b = [&](const Tensor& db) { return torchops::matmul(inverse, system.as_matrices(db)); };
    return system.as_given(plus(through(d[0], by_a), through(d[1], by_b)));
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
    if (!is_gels(driver, a.device()) || any_tensor(is_foreign, a, b)) return at::linalg_lstsq(a, b, rcond, driver);
    const LeastSquares system{a, b};
    const Tensor x = call<LstsqSolution>(a, b, least_norm);
    Tensor residuals = at::empty({0}, real_options(a));
    if (a.sym_size(-2) > a.sym_size(-1)) {
      const FullPrecision guard;
      const Tensor errors = torchops::matmul(a, system.as_matrices(x)) - system.as_matrices(b);
      const Tensor moduli = a.is_complex() ? errors.abs() : errors;
      const SizeVector sums = with_batch_of(errors, {1, errors.sym_size(-1)});
      residuals = contraction(moduli, moduli, sums, strides_by_columns(sums), /*exact=*/true);
      residuals = at::_unsafe_view_symint(residuals, with_batch_of(errors, {errors.sym_size(-1)}));
    } else if (is_differentiated(x)) {
      residuals = at::real(x).slice(-1, 0, 0).flatten().clone();  // torch's can be differentiated too
    }
    return {x, residuals, a.new_empty({0}, at::kLong), at::empty({0}, real_options(a))};
  }

  static Verdict verdict(CallSite& site, const Tensor& a, const Tensor& b, std::optional<double> /*rcond*/,
                         Driver driver, bool /*least_norm*/) {
    if (!LeastSquares{a, b}.solution_sizes()) return kInvalid;
    if (!is_gels(driver, site.device)) return declined("only the driver gels is ours");
    if (!site.target(a).cuda) return beyond_limit("the switch takes it only on a GPU");
    return decomposition_verdict(site, is_tall(a) ? a : meta_twin(a).mT(), routine_of<small::Lstsq>());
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
