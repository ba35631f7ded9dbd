// cholesky_inverse and its gradient.
#include <ATen/ops/cholesky_inverse.h>
#include <ATen/ops/empty.h>

#include "ops/linalg/factor.h"
#include "ops/products/product.h"
#include "strided/linalg/small/routines/cholesky_solve.h"

namespace torchops {
namespace {

// As in torch, the factor's other triangle counts in the gradient, although it does not in the result.
struct CholeskyInverseGrad : Operator {
  static constexpr const char* name = "cholesky_inverse_grad";
  static constexpr const char* schema = "(Tensor factor, Tensor out, Tensor out_grad, bool upper=False) -> Tensor";

  static void check(const Tensor& factor, const Tensor& out, const Tensor& g) {
    check_square_result(name, out, g);
    check_alike(name, "factor", factor, "out", out);
    check_sizes(name, "factor", factor, "out", out.sym_sizes());
  }

  static Tensor kernel(const Tensor& factor, const Tensor& out, const Tensor& g, bool upper) {
    using R = small::CholeskyInverseGrad;
    check(factor, out, g);
    Tensor da = at::empty_symint(out.sym_sizes(), out.options());
    if (!needs_plan(da)) return da;
    if (SmallJob(routine_of<R>(),
                 {{R::L, as_lower(factor, upper)}, {R::X, out}, {R::G, g}, {R::DL, as_lower(da, upper)}})
            .run("da"))
      return da;
    da.reset();
    return stock(factor, out, g, upper).contiguous();
  }

  static Tensor stock(const Tensor& factor, const Tensor& out, const Tensor& g, bool upper) {
    check(factor, out, g);
    const FullPrecision guard;
    const Tensor both = torchops::matmul(torchops::matmul(out, g + g.mH()), out).neg();
    return upper ? torchops::matmul(factor, both) : torchops::matmul(both, factor);
  }
};

struct CholeskyInverse : OnMatrices {
  static constexpr const char* name = "cholesky_inverse";
  static constexpr const char* schema = "(Tensor factor, bool upper=False) -> Tensor";
  static constexpr Autocast autocast = Autocast::float32_on_cpu;

  static Tensor kernel(const Tensor& factor, bool upper) {
    using R = small::CholeskyInverse;
    check_square(name, "factor", factor);
    Tensor out = empty_by_columns(factor.sym_sizes(), factor.options());
    if (!needs_plan(out)) return out;
    // Torch refuses a zero on the diagonal only on the CPU.
    const Tensor info = factor.is_cpu() ? info_for(factor) : Tensor();
    if (!SmallJob(routine_of<R>(), {{R::L, as_lower(factor, upper)}, {R::X, out}, {R::Info, info}})
             .run_or_record("out"))
      return at::cholesky_inverse_out(out, factor, upper);
    if (info.defined()) check_info(info, name);
    return out;
  }

  static Tensor stock(const Tensor& factor, bool upper) { return at::cholesky_inverse(factor, upper); }

  static auto saved(const Tensor& out, const Tensor& factor, bool upper) { return std::tuple(factor, out, upper); }
  static Tensor backward(const Backprop& back, const Tensor& factor, const Tensor& out, bool upper) {
    return call<CholeskyInverseGrad>(factor, out, back[0], upper);
  }

  static Tensor tangent(const Tangents& d, const Tensor& out, const Tensor& factor, bool upper) {
    const FullPrecision guard;
    return torchops::matmul(torchops::matmul(out, tangent_from_factor(factor, d[0], upper)), out).neg();
  }

  static Verdict verdict(CallSite& site, const Tensor& factor, bool /*upper*/) {
    if (factor.dim() < 2 || factor.size(-1) != factor.size(-2)) return kInvalid;
    return decomposition_verdict(site, factor, routine_of<small::CholeskyInverse>());
  }
  static std::vector<Rule> replaces() { return {rule<CholeskyInverse>(name, name, Keys::both)}; }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchops, library) { define<CholeskyInverse, CholeskyInverseGrad>(library); }

}  // namespace torchops
