// pinv and its gradient.
#include "ops/spectral/pinv.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/linalg_pinv.h>

#include "ops/spectral/spectral.h"
#include "strided/linalg/small/routines/pinv.h"

namespace torchops {
namespace {

struct PinvGrad : Operator {
  static constexpr const char* name = "pinv_grad";
  static constexpr const char* schema = "(Tensor a, Tensor out, Tensor out_grad) -> Tensor";

  static void check(const Tensor& a, const Tensor& out, const Tensor& g) {
    check_matrices(name, "a", a);
    check_given(name, "out", out, a.options(), with_batch_of(a, {a.sym_size(-1), a.sym_size(-2)}));
    check_given(name, "out_grad", g, a.options(), out.sym_sizes());
  }

  static Tensor kernel(const Tensor& a, const Tensor& out, const Tensor& g) {
    using R = small::PinvGrad;
    check(a, out, g);
    Tensor da = at::empty_symint(a.sym_sizes(), a.options());
    if (!needs_plan(da)) return da;
    const bool tall = is_tall(a);
    const SmallJob job(routine_of<R>(), {{R::A, adjoint_if(tall, a)},
                                         {R::X, adjoint_if(!tall, out)},
                                         {R::DX, adjoint_if(!tall, g)},
                                         {R::DA, adjoint_if(tall, da)}});
    return job.run("da") ? da : da.copy_(stock(a, out, g));
  }

  // The formula of small::PinvGrad.
  static Tensor stock(const Tensor& a, const Tensor& out, const Tensor& g) {
    check(a, out, g);
    if (a.sym_size(-2) > a.sym_size(-1)) return stock(a.mT(), out.mT(), g.mT()).mT();
    const FullPrecision guard;
    const auto times = [](const Tensor& x, const Tensor& y) { return torchops::matmul(x, y); };
    const Tensor k = times(g.mH(), out);
    return times(k - k.mH() - times(times(a, out), k), out.mH()) + times(times(out.mH(), out), g.mH() - times(k, a));
  }
};

// With tolerances that broadcast against the batch.
struct PinvWithTensors : Operator {
  static constexpr const char* name = "_pinv";
  static constexpr const char* schema =
      "(Tensor a, *, Tensor? atol=None, Tensor? rtol=None, bool hermitian=False) -> Tensor";

  // Whether it has at most one real number for each matrix.
  static bool is_per_matrix(const OptionalTensor& tolerance, const Tensor& a) {
    if (!tolerance) return true;
    const SizeVector batch = with_batch_of(a, {});
    const std::optional<SizeVector> both = broadcast_sizes(tolerance->sym_sizes(), batch);
    return !tolerance->is_complex() && both && same_sizes(*both, batch) &&
           (tolerance->device() == a.device() || (tolerance->is_cpu() && tolerance->dim() == 0));
  }

  static Tensor kernel(const Tensor& a, const OptionalTensor& atol, const OptionalTensor& rtol, bool hermitian) {
    using R = small::Pinv;
    (hermitian ? check_square : check_matrices)("pinv", "a", a);
    TORCH_CHECK(is_per_matrix(atol, a) && is_per_matrix(rtol, a),
                "torchops.pinv: atol and rtol must be real, on a's device, and broadcast to the batch of a ",
                a.sym_sizes());
    Tensor out = at::empty_symint(with_batch_of(a, {a.sym_size(-1), a.sym_size(-2)}), a.options());
    if (!needs_plan(a)) return out;
    const auto rounded = [&](const OptionalTensor& t) { return t ? t->to(real_options(a)) : Tensor(); };
    const bool tall = is_tall(a);
    const Tensor status = status_for(a);
    const SmallJob job(routine_of<R>(),
                       {{R::A, adjoint_if(tall, a)},
                        {R::Atol, rounded(atol)},
                        {R::Rtol, rounded(rtol)},
                        {R::X, adjoint_if(!tall, out)},
                        {R::Info, status}},
                       hermitian ? R::kHermitian : 0);
    if (!job.run_or_record("out")) {
      const FullPrecision guard;
      return out.copy_(stock(a, atol, rtol, hermitian));
    }
    check_status(status, a, "linalg.svd", [&](const Tensor& failed) { stock(failed, {}, {}, hermitian); });
    return out;
  }

  static Tensor stock(const Tensor& a, const OptionalTensor& atol, const OptionalTensor& rtol, bool hermitian) {
    return at::linalg_pinv(a, atol, rtol, hermitian);
  }

  static auto saved(const Tensor& out, const Tensor& a, const OptionalTensor& /*atol*/, const OptionalTensor& /*rtol*/,
                    bool /*hermitian*/) {
    return std::tuple(a, out);
  }
  static Tensor backward(const Backprop& back, const Tensor& a, const Tensor& out) {
    return call<PinvGrad>(a, out, back[0]);
  }

  static Tensor mapped(const Tensor& a, const OptionalTensor& atol, const OptionalTensor& rtol, bool hermitian) {
    if (a.dim() < 2 || !is_per_matrix(atol, a) || !is_per_matrix(rtol, a)) return stock(a, atol, rtol, hermitian);
    return call_mapped<PinvWithTensors>({2, kShared, kShared}, a, atol, rtol, hermitian);
  }

  static Tensor tangent(const Tangents& d, const Tensor& out, const Tensor& a, const OptionalTensor& /*atol*/,
                        const OptionalTensor& /*rtol*/, bool /*hermitian*/) {
    return through(d[0], [&](const Tensor& da) { return call<PinvGrad>(a.mH(), out.mH(), da); });
  }

  static Verdict verdict(CallSite& site, const Tensor& a, const OptionalTensor& atol, const OptionalTensor& rtol,
                         bool hermitian) {
    if (a.dim() < 2 || (hermitian && a.size(-1) != a.size(-2)) || !is_per_matrix(atol, a) || !is_per_matrix(rtol, a) ||
        needs_graph(atol, rtol))
      return kInvalid;
    if (site.peer == Peer::eager && !a.is_meta() && at::autocast::is_autocast_enabled(site.device.type()))
      return declined("autocast lowers the precision of torch's result");
    return spectral_verdict(site, a, routine_of<small::Pinv>(), Answer::unique);
  }
  // The other overloads and torch.pinverse call it.
  static std::vector<Rule> replaces() {
    return {rule<PinvWithTensors>("pinv", "linalg_pinv.atol_rtol_tensor", Keys::autograd)};
  }
};

struct Pinv : Operator {
  static constexpr const char* name = "pinv";
  static constexpr const char* schema =
      "(Tensor a, *, float? atol=None, float? rtol=None, bool hermitian=False) -> Tensor";
  static constexpr Autograd autograd = Autograd::decomposed;

  static Tensor kernel(const Tensor& a, std::optional<double> atol, std::optional<double> rtol, bool hermitian) {
    const auto filled = [&](std::optional<double> value) {
      return value ? OptionalTensor(at::full({}, *value, real_options(a))) : std::nullopt;
    };
    return call<PinvWithTensors>(a, filled(atol), filled(rtol), hermitian);
  }

  static Verdict verdict(CallSite& site, const Tensor& a, std::optional<double> /*atol*/,
                         std::optional<double> /*rtol*/, bool hermitian) {
    return PinvWithTensors::verdict(site, a, {}, {}, hermitian);
  }
};

}  // namespace

Tensor pinv(const Tensor& a) { return Pinv::kernel(a, {}, {}, false); }
Tensor pinv_grad(const Tensor& a, const Tensor& out, const Tensor& out_grad) {
  return call<PinvGrad>(a, out, out_grad);
}

TORCH_LIBRARY_FRAGMENT(torchops, library) { define<Pinv, PinvWithTensors, PinvGrad>(library); }

}  // namespace torchops
