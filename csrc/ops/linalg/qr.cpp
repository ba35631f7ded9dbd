// qr and its gradient.
#include "strided/linalg/small/routines/qr.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/linalg_qr.h>
#include <ATen/ops/zeros_like.h>

#include "ops/linalg/factor.h"
#include "ops/products/product.h"

namespace torchops {
namespace {

// For a reduced factorisation.
struct QrGrad : Operator {
  static constexpr const char* name = "qr_grad";
  static constexpr const char* schema = "(Tensor q, Tensor r, Tensor? q_grad, Tensor? r_grad) -> Tensor";

  static void check(const Tensor& q, const Tensor& r, const OptionalTensor& dq, const OptionalTensor& dr) {
    check_matrices(name, "q", q);
    check_matrices(name, "r", r);
    check_alike(name, "r", r, "q", q);
    const c10::SymInt k = q.sym_size(-2).min(r.sym_size(-1));
    check_sizes(name, "q", q, "a reduced Q", with_batch_of(r, {q.sym_size(-2), k}));
    check_sizes(name, "r", r, "a reduced R", with_batch_of(q, {k, r.sym_size(-1)}));
    for (const auto& [label, g, of] : {std::tuple("q_grad", dq, q), std::tuple("r_grad", dr, r)}) {
      if (!g) continue;
      check_alike(name, label, *g, "q", q);
      check_sizes(name, label, *g, "its factor", of.sym_sizes());
    }
  }

  static Tensor kernel(const Tensor& q, const Tensor& r, const OptionalTensor& dq, const OptionalTensor& dr) {
    using R = small::QrGrad;
    check(q, r, dq, dr);
    Tensor da = at::empty_symint(with_batch_of(q, {q.sym_size(-2), r.sym_size(-1)}), q.options());
    if (!needs_plan(da)) return da;
    const auto given = [](const OptionalTensor& g) { return g.value_or(Tensor()); };
    if (r.size(-1) == r.size(-2) &&
        SmallJob(routine_of<R>(), {{R::Q, q}, {R::R, r}, {R::DQ, given(dq)}, {R::DR, given(dr)}, {R::DA, da}})
            .run("da"))
      return da;
    da.reset();
    return stock(q, r, dq, dr).contiguous();
  }

  static Tensor stock(const Tensor& q, const Tensor& r, const OptionalTensor& dq, const OptionalTensor& dr) {
    check(q, r, dq, dr);
    const FullPrecision guard;
    const c10::SymInt k = r.sym_size(-2);
    if (k != r.sym_size(-1)) {
      // The columns past the leading square are Q times those of R.
      const Tensor square = r.slice_symint(-1, 0, k);
      const Tensor rest = r.slice_symint(-1, k);
      if (!dr) return at::cat({call<QrGrad>(q, square, dq, dr), at::zeros_like(rest)}, -1);
      const Tensor rest_grad = dr->slice_symint(-1, k);
      const Tensor passed = torchops::matmul(q, torchops::matmul(rest, rest_grad.mH()));
      const Tensor leading =
          call<QrGrad>(q, square, if_defined(dq ? *dq + passed : passed), if_defined(dr->slice_symint(-1, 0, k)));
      return at::cat({leading, torchops::matmul(q, rest_grad)}, -1);
    }
    Tensor sum = dr ? torchops::matmul(*dr, r.mH()) : at::zeros_like(r);
    if (dq) sum = sum - torchops::matmul(q.mH(), *dq);
    sum = half_triangle(sum, /*upper=*/true);
    sum = torchops::matmul(q, sum + sum.mH());
    return torchops::triangular_solve(r.conj(), dq ? sum + *dq : sum, /*upper=*/true, /*transpose=*/true,
                                      /*left=*/false);
  }
};

struct Qr : OnMatrices {
  static constexpr const char* name = "qr";
  static constexpr const char* schema = "(Tensor a, str mode=\"reduced\") -> (Tensor Q, Tensor R)";
  static constexpr Autocast autocast = Autocast::float32_on_cpu;

  static bool is_mode(std::string_view mode) { return mode == "reduced" || mode == "complete" || mode == "r"; }

  static Pair kernel(const Tensor& a, std::string_view mode) {
    using R = small::Qr;
    check_matrices(name, "a", a);
    TORCH_CHECK(is_mode(mode), "torchops.qr: mode must be 'reduced', 'complete' or 'r', but it is '", mode, "'");
    const c10::SymInt m = a.sym_size(-2);
    const c10::SymInt k = mode == "complete" ? m : m.min(a.sym_size(-1));
    Tensor q = mode == "r" ? a.new_empty({0}) : empty_by_columns(with_batch_of(a, {m, k}), a.options());
    Tensor r = empty_by_columns(with_batch_of(a, {k, a.sym_size(-1)}), a.options());
    if (needs_plan(a)
            ? SmallJob(routine_of<R>(), {{R::A, a}, {R::Q, only_if(mode != "r", q)}, {R::R, r}}).run_or_record("out")
            : a.is_meta())
      return {q, r};
    q = r = Tensor();
    return stock(a, mode);
  }

  static Pair stock(const Tensor& a, std::string_view mode) { return at::linalg_qr(a, mode); }

  static auto saved(const Pair& results, const Tensor& /*a*/, std::string_view mode) {
    return std::tuple(std::get<0>(results), std::get<1>(results), mode != "r");
  }
  static void check_differentiable(const Tensor& r, bool has_q) {
    TORCH_CHECK(has_q,
                "The derivative of linalg.qr depends on Q, which is not computed when mode='r'. Please use "
                "linalg.qr(A, mode='reduced') if you are going to differentiate through linalg.qr.");
    TORCH_CHECK(r.sym_size(-2) <= r.sym_size(-1),
                "The QR decomposition is not differentiable when mode='complete' and nrows > ncols.");
  }
  static Tensor backward(const Backprop& back, const Tensor& q, const Tensor& r, bool has_q) {
    check_differentiable(r, has_q);
    return call<QrGrad>(q, r, if_defined(back[0]), if_defined(back[1]));
  }

  static Pair tangent(const Tangents& d, const Pair& results, const Tensor& /*a*/, std::string_view mode) {
    const auto& [q, r] = results;
    check_differentiable(r, mode != "r");
    const FullPrecision guard;
    const auto square = [k = r.sym_size(-2)](const Tensor& t) { return t.slice_symint(-1, 0, k); };
    const Tensor over_r = torchops::triangular_solve(square(r), square(d[0]), true, false, /*left=*/false);
    const Tensor inner = torchops::matmul(q.mH(), over_r);
    const Tensor dq = over_r - torchops::matmul(q, half_triangle(inner + inner.mH(), /*upper=*/true));
    return {dq, torchops::matmul(q.mH(), d[0] - torchops::matmul(dq, r)).triu()};
  }

  static Verdict verdict(CallSite& site, const Tensor& a, std::string_view mode) {
    if (!is_mode(mode) || a.dim() < 2) return kInvalid;
    const Verdict verdict = decomposition_verdict(site, a, routine_of<small::Qr>());
    if (!verdict.is_taken() || mode != "complete") return verdict;
    const Tensor q = a.new_empty({}).expand(c10::asIntArrayRefUnchecked(with_batch_of(a, {a.size(-2), a.size(-2)})));
    return has_small_kernel(site, routine_of<small::Qr>(), q) ? verdict : kNoKernel;
  }
  // torch.qr calls it.
  static std::vector<Rule> replaces() { return {rule<Qr>(name, "linalg_qr", Keys::both)}; }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchops, library) { define<Qr, QrGrad>(library); }

}  // namespace torchops
