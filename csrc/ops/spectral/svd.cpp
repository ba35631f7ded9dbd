// svd, svdvals and their gradient.
#include "ops/spectral/svd.h"

#include <ATen/ops/_linalg_svd.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/diag_embed.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/imag.h>
#include <ATen/ops/real.h>
#include <ATen/ops/zeros_like.h>

#include "ops/spectral/spectral.h"
#include "strided/linalg/small/routines/svd.h"

namespace torchops {
namespace {

using Driver = std::optional<std::string_view>;

// For a reduced decomposition.
struct SvdGrad : Operator {
  static constexpr const char* name = "svd_grad";
  static constexpr const char* schema =
      "(Tensor u, Tensor s, Tensor vh, Tensor? u_grad, Tensor? s_grad, Tensor? vh_grad) -> Tensor";

  static void check(const Tensor& u, const Tensor& s, const Tensor& vh, const OptionalTensor& du,
                    const OptionalTensor& ds, const OptionalTensor& dvh) {
    check_matrices(name, "u", u);
    check_matrices(name, "vh", vh);
    const c10::SymInt k = u.sym_size(-2).min(vh.sym_size(-1));
    check_given(name, "u", u, u.options(), with_batch_of(u, {u.sym_size(-2), k}));
    check_given(name, "s", s, real_options(u), with_batch_of(u, {k}));
    check_given(name, "vh", vh, u.options(), with_batch_of(u, {k, vh.sym_size(-1)}));
    check_given(name, "u_grad", du, u.options(), u.sym_sizes());
    check_given(name, "s_grad", ds, s.options(), s.sym_sizes());
    check_given(name, "vh_grad", dvh, u.options(), vh.sym_sizes());
  }

  static Tensor kernel(const Tensor& u, const Tensor& s, const Tensor& vh, const OptionalTensor& du,
                       const OptionalTensor& ds, const OptionalTensor& dvh) {
    using R = small::SvdGrad;
    check(u, s, vh, du, ds, dvh);
    Tensor da = at::empty_symint(with_batch_of(u, {u.sym_size(-2), vh.sym_size(-1)}), u.options());
    if (!needs_plan(da)) return da;
    const bool tall = is_tall(da);
    const Tensor phases = u.is_complex() && (du || dvh) ? status_for(u) : Tensor();
    const SmallJob job(routine_of<R>(), {{tall ? R::Longs : R::Shorts, u.mH()},
                                         {tall ? R::Shorts : R::Longs, vh},
                                         {tall ? R::DLongs : R::DShorts, adjoint_if(true, or_undefined(du))},
                                         {tall ? R::DShorts : R::DLongs, or_undefined(dvh)},
                                         {R::Values, s},
                                         {R::DValues, or_undefined(ds)},
                                         {R::DA, adjoint_if(tall, da)},
                                         {R::Info, phases}});
    if (!job.run("da")) return da.reset(), stock(u, s, vh, du, ds, dvh).contiguous();
    check_phases(phases, name, "singular vectors");
    return da;
  }

  // The formula of small::SvdGrad.
  static Tensor stock(const Tensor& u, const Tensor& s, const Tensor& vh, const OptionalTensor& du,
                      const OptionalTensor& ds, const OptionalTensor& dvh) {
    check(u, s, vh, du, ds, dvh);
    const FullPrecision guard;
    const auto times = [](const Tensor& x, const Tensor& y) { return torchops::matmul(x, y); };
    Tensor inner = at::diag_embed(ds ? *ds : at::zeros_like(s)).to(u.scalar_type());
    if (!du && !dvh) return times(times(u, inner), vh);
    const Tensor along_u = du ? times(u.mH(), *du) : at::zeros_like(inner);
    const Tensor along_v = dvh ? times(*dvh, vh.mH()) : at::zeros_like(inner);
    const Tensor x = along_u - along_u.mH();
    const Tensor y = along_v.mH() - along_v;
    if (u.is_complex()) {
      const Tensor turn_u = at::imag(x.diagonal(0, -2, -1));
      const Tensor turn_v = at::imag(y.diagonal(0, -2, -1));
      check_phases((turn_u + turn_v).abs() > (turn_v.abs() + 1) * small::kPhaseTolerance, name, "singular vectors");
      if (du && dvh) inner = inner + at::diag_embed(x.diagonal(0, -2, -1) / (s * 2));
    }
    const Tensor by_row = s.unsqueeze(-1);
    const Tensor by_column = s.unsqueeze(-2);
    inner = inner + (x * by_column + by_row * y) / gaps_between(s * s);
    if (du && u.sym_size(-2) > s.sym_size(-1))
      return times(times(u, inner - along_u / by_column) + *du / by_column, vh);
    if (dvh && vh.sym_size(-1) > s.sym_size(-1)) return times(u, times(inner - along_v / by_row, vh) + *dvh / by_row);
    return times(times(u, inner), vh);
  }
};

// A Meta kernel cannot see the device, on which the layout of Vh depends, so it is told.
struct LaidOutSvd : OnMatrices {
  static constexpr const char* name = "_svd";
  static constexpr const char* schema =
      "(Tensor a, bool full_matrices, bool compute_uv, bool vh_by_rows) -> (Tensor, Tensor, Tensor)";
  static constexpr Autocast autocast = Autocast::float32_on_cpu;

  static Triple kernel(const Tensor& a, bool full, bool compute_uv, bool vh_by_rows) {
    using R = small::Svd;
    check_matrices("svd", "a", a);
    const c10::SymInt m = a.sym_size(-2);
    const c10::SymInt n = a.sym_size(-1);
    const c10::SymInt k = m.min(n);
    const SizeVector vh_sizes = with_batch_of(a, {full ? n : k, n});
    const Tensor s = at::empty_symint(with_batch_of(a, {k}), real_options(a));
    Tensor u = compute_uv ? empty_by_columns(with_batch_of(a, {m, full ? m : k}), a.options()) : a.new_empty({0});
    Tensor vh = !compute_uv  ? a.new_empty({0})
                : vh_by_rows ? at::empty_symint(vh_sizes, a.options())
                             : empty_by_columns(vh_sizes, a.options());
    if (needs_plan(a)) {
      const bool tall = is_tall(a);
      const Tensor status = status_for(a);
      const SmallJob job(routine_of<R>(),
                         {{R::A, adjoint_if(tall, a)},
                          {R::Values, s},
                          {tall ? R::Longs : R::Shorts, adjoint_if(true, only_if(compute_uv, u))},
                          {tall ? R::Shorts : R::Longs, only_if(compute_uv, vh)},
                          {R::Info, status}},
                         tall ? R::kShortsLead : 0);
      if (job.run_or_record("out")) {
        check_status(status, a, "linalg.svd", [&](const Tensor& failed) { stock(failed, full, compute_uv, true); });
        return {u, s, vh};
      }
    }
    if (a.is_meta()) return {u, s, vh};
    const SizeVector vh_strides = vh.sym_strides().vec();
    u = vh = Tensor();
    const auto [own_u, own_s, own_vh] = stock(a, full, compute_uv, vh_by_rows);
    return {own_u, own_s, with_strides(own_vh, vh_strides)};
  }

  static Triple stock(const Tensor& a, bool full, bool compute_uv, bool /*vh_by_rows*/) {
    return at::_linalg_svd(a, full, compute_uv);
  }

  static auto saved(const Triple& results, const Tensor& /*a*/, bool /*full*/, bool /*compute_uv*/, bool /*by_rows*/) {
    return results;
  }
  // The vectors that only complete a basis have no derivative.
  static Tensor leading(const Tensor& t, int64_t dim, const Tensor& s) {
    return t.defined() && t.sym_size(dim) != s.sym_size(-1) ? t.narrow_symint(dim, 0, s.sym_size(-1)) : t;
  }
  static Tensor backward(const Backprop& back, const Tensor& u, const Tensor& s, const Tensor& vh) {
    TORCH_CHECK(u.dim() > 1, "torchops.svd: the gradient needs the vectors, but compute_uv was False");
    const auto reduced = [&](const Tensor& t, int64_t dim) { return leading(t, dim, s); };
    return call<SvdGrad>(reduced(u, -1), s, reduced(vh, -2), if_defined(reduced(back[0], -1)), if_defined(back[1]),
                         if_defined(reduced(back[2], -2)));
  }

  // Of the phase that a complex pair of vectors gains, each gets half, as in torch.
  static Triple tangent(const Tangents& d, const Triple& results, const Tensor& /*a*/, bool /*full*/, bool compute_uv,
                        bool /*by_rows*/) {
    TORCH_CHECK(compute_uv, "torchops.svd: the tangent needs the vectors, but compute_uv was False");
    const FullPrecision guard;
    const auto times = [](const Tensor& x, const Tensor& y) { return torchops::matmul(x, y); };
    const auto& [all_u, s, all_vh] = results;
    const Tensor u = leading(all_u, -1, s);
    const Tensor vh = leading(all_vh, -2, s);
    const Tensor by_row = s.unsqueeze(-1);
    const Tensor by_column = s.unsqueeze(-2);
    const Tensor from_right = times(d[0], vh.mH());
    const Tensor inner = times(u.mH(), from_right);
    const Tensor ds = at::real(inner.diagonal(0, -2, -1));
    const Tensor rest = inner - at::diag_embed(ds);
    const auto turn = [&, gaps = gaps_between(s * s)](const Tensor& x) { return (x + x.mH()) / gaps; };
    const Tensor phases = at::diag_embed(rest.diagonal(0, -2, -1) / (s * 2));
    Tensor du = times(u, u.is_complex() ? turn(rest * by_column) + phases : turn(rest * by_column));
    Tensor dvh = times((u.is_complex() ? turn(rest * by_row) - phases : turn(rest * by_row)).mH(), vh);
    if (u.sym_size(-2) > s.sym_size(-1)) du = du + (from_right - times(u, inner)) / by_column;
    if (vh.sym_size(-1) > s.sym_size(-1)) dvh = dvh + (times(u.mH(), d[0]) - times(inner, vh)) / by_row;
    return {at::constant_pad_nd_symint(du, {0, all_u.sym_size(-1) - s.sym_size(-1)}), ds,
            at::constant_pad_nd_symint(dvh, {0, 0, 0, all_vh.sym_size(-2) - s.sym_size(-1)})};
  }
};

struct Svd : Operator {
  static constexpr const char* name = "svd";
  static constexpr const char* schema =
      "(Tensor a, bool full_matrices=True, bool compute_uv=True, *, str? driver=None) -> (Tensor U, Tensor S, Tensor "
      "Vh)";
  static constexpr Autograd autograd = Autograd::decomposed;

  static Triple kernel(const Tensor& a, bool full, bool compute_uv, Driver driver) {
    if (driver) return at::_linalg_svd(a, full, compute_uv, driver);
    const bool cusolver = a.is_cuda() && at::globalContext().linalgPreferredBackend() != at::LinalgBackend::Magma;
    return call<LaidOutSvd>(a, full, compute_uv, cusolver);
  }

  static Verdict judge(const CallSite& site, const Tensor& a, bool full, Driver driver, Answer answer) {
    if (driver) return declined("it names a driver");
    const Verdict verdict = spectral_verdict(site, a, routine_of<small::Svd>(), answer);
    if (!verdict.is_taken() || !full) return verdict;
    const int64_t longer = std::max(a.size(-2), a.size(-1));
    const Tensor square = meta_twin(a).new_empty_symint(with_batch_of(a, {longer, longer}));
    return has_small_kernel(site, routine_of<small::Svd>(), square) ? verdict : kNoKernel;
  }
  static Verdict verdict(CallSite& site, const Tensor& a, bool full, bool compute_uv, Driver driver) {
    return judge(site, a, full && compute_uv, driver, compute_uv ? Answer::one_of_many : Answer::unique);
  }
  // linalg.svd and torch.svd call it.
  static std::vector<Rule> replaces() { return {rule<Svd>(name, "_linalg_svd", Keys::both)}; }
};

// torch.svd, for the compiled switch.
struct SvdWithV : Operator {
  static constexpr const char* name = "_svd_with_v";
  static constexpr const char* schema = "(Tensor a, bool some) -> (Tensor U, Tensor S, Tensor V)";
  static constexpr Autograd autograd = Autograd::decomposed;

  static Triple kernel(const Tensor& a, bool some) {
    const auto [u, s, vh] = Svd::kernel(a, !some, true, std::nullopt);
    return {u, s, vh.mH()};
  }

  static Verdict verdict(CallSite& site, const Tensor& a, bool some) {
    return Svd::verdict(site, a, !some, true, std::nullopt);
  }
};

struct Svdvals : Operator {
  static constexpr const char* name = "svdvals";
  static constexpr const char* schema = "(Tensor a, *, str? driver=None) -> Tensor";
  static constexpr Autograd autograd = Autograd::decomposed;

  static Tensor kernel(const Tensor& a, Driver driver) {
    return std::get<1>(Svd::kernel(a, false, may_be_differentiated(a), driver));
  }

  static Verdict verdict(CallSite& site, const Tensor& a, Driver driver) {
    return Svd::judge(site, a, false, driver, Answer::unique);
  }
  // matrix_rank, cond and the spectral and nuclear norms call it.
  static std::vector<Rule> replaces() { return {rule<Svdvals>(name, "linalg_svdvals", Keys::composite)}; }
};

}  // namespace

Triple reduced_svd(const Tensor& a) { return Svd::kernel(a, false, true, std::nullopt); }

TORCH_LIBRARY_FRAGMENT(torchops, library) { define<Svd, LaidOutSvd, SvdGrad, SvdWithV, Svdvals>(library); }

}  // namespace torchops
