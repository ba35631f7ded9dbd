// einsum, its gradient, and the contraction that a compiled multiply and sum becomes.
#include <ATen/ops/einsum.h>

#include "ops/einsum/verdict.h"
#include "ops/products/budget.h"
#include "ops/reductions/passes.h"
#include "strided/gemm/cost.h"

namespace torchops {
namespace {

bool are_plain_and_alike(at::TensorList operands) {
  return std::all_of(operands.begin(), operands.end(), [&](const Tensor& t) {
    return is_blas_type(t.scalar_type()) && t.scalar_type() == operands[0].scalar_type() &&
           t.device() == operands[0].device() && !is_foreign(t);
  });
}

struct Einsum : Operator {
  static constexpr const char* name = "einsum";
  static constexpr const char* schema = "(str equation, Tensor[] operands, *, int[]? path=None) -> Tensor";
  static constexpr Autograd autograd = Autograd::decomposed;

  static Tensor kernel(std::string_view equation, at::TensorList operands, at::OptionalIntArrayRef given) {
    const std::vector<int64_t> found = given ? std::vector<int64_t>() : default_path(equation, operands);
    const at::OptionalIntArrayRef path = found.empty() ? given : at::IntArrayRef(found);
    const bool takes = are_plain_and_alike(operands) && (!path || is_valid_path(*path, operands.size()));
    const std::optional<Aligned> all = takes ? align_all(equation, operands) : std::nullopt;
    // Torch computes the rest, or says what is wrong with it.
    if (!all) return at::einsum(equation, operands, path);
    Steps steps;
    return evaluate(*all, path.value_or(at::IntArrayRef()), steps);
  }

  static constexpr auto verdict = einsum_verdict;
  static Tensor substitute(const CallSite& /*site*/, std::string_view equation, at::TensorList operands,
                           at::OptionalIntArrayRef path) {
    return substitute_einsum(equation, operands, path);
  }
  static std::vector<Rule> replaces() { return {rule<Einsum>(name, "einsum", Keys::composite)}; }
};

// The gradient of one operand is the einsum of the incoming one and the others.
struct EinsumGrad : Operator {
  static constexpr const char* name = "einsum_grad";
  static constexpr const char* schema = "(str equation, Tensor[] operands, Tensor out_grad, int index) -> Tensor";
  static constexpr Autograd autograd = Autograd::decomposed;

  static Tensor kernel(std::string_view equation, at::TensorList operands, const Tensor& out_grad, int64_t index) {
    std::optional<Aligned> all = align_all(equation, operands);
    if (!all) at::einsum(equation, operands);
    TORCH_CHECK(all, "torchops.", name, ": the operands do not fit the equation ", equation);
    TORCH_CHECK_INDEX(index >= 0 && index < static_cast<int64_t>(operands.size()), "torchops.", name, ": index ", index,
                      " names none of the ", operands.size(), " operands");
    for (const Tensor& operand : operands) check_alike(name, "an operand", operand, "out_grad", out_grad);
    const int64_t rank = all->equation.rank;
    const int64_t result_rank = all->equation.result_rank;
    check_sizes(name, "out_grad", out_grad, "the result", Sizes(all->sizes).slice(0, result_rank));

    const c10::impl::ExcludeDispatchKeyGuard guard(c10::autocast_dispatch_keyset);
    const Tensor own = all->operands[index];
    Steps steps;
    OperandList factors;  // what the forward multiplies it by, last first
    const auto collect = [&](const Tensor& left, const Tensor& right, const OperandList& rest) {
      if (!left.is_same(own) && !right.is_same(own)) {
        return contract_pair(
            left, right,
            [&](int64_t place) { return place < result_rank || any_spans(rest, place) || any_spans(factors, place); },
            steps);
      }
      factors.push_front((left.is_same(own) ? right : left).conj());
      return Tensor(own);
    };
    const std::vector<int64_t> path = default_path(equation, operands);
    follow(is_valid_path(path, operands.size()) ? path : at::IntArrayRef(), all->operands, collect);

    factors.push_front(out_grad);
    while (factors.front().dim() < rank) factors.front() = factors.front().unsqueeze(-1);
    const Tensor shares = follow({}, factors, [&](const Tensor& left, const Tensor& right, const OperandList& rest) {
      return contract_pair(
          left, right, [&](int64_t place) { return spans(own, place) || any_spans(rest, place); }, steps);
    });
    // Off a diagonal it is zero, and along a label that nothing else has it repeats.
    const Tensor& operand = operands[index];
    Tensor gradient = shares.new_empty_strided_symint(operand.sym_sizes(), dense_strides(operand));
    if (!TORCH_GUARD_OR_FALSE(own.sym_numel().sym_eq(operand.sym_numel()))) gradient.zero_();
    align(gradient, all->equation.operands[index], rank).copy_(shares);
    return gradient;
  }
};

// (x * y).sum(dim), in `dtype` and never in TF32. The operands and the result are copied to and from the layouts of a
// plain batched product by ATen's operators, which Inductor fuses into their neighbours.
struct MultiplySum : Operator {
  static constexpr const char* name = "_multiply_sum";
  static constexpr const char* schema = "(Tensor x, Tensor y, int[] dim, bool keepdim, ScalarType dtype) -> Tensor";
  static constexpr Autograd autograd = Autograd::decomposed;

  struct AsMatrices : Steps {
    Tensor contract(const Factors& f) override {
      const Geometry result = f.result();
      at::DimVector order;
      for (const at::DimVector* group : {&f.batch, &f.rows, &f.columns, &f.summed}) order.append(*group);
      const auto merged = [&](const Tensor& t, const at::DimVector& own) {
        SizeVector sizes;
        for (const at::DimVector* group : {&f.batch, &f.rows, &f.columns, &f.summed}) {
          sizes.emplace_back(1);
          if (group != &f.batch && group != &f.summed && group != &own) continue;
          for (const int64_t place : *group) sizes.back() *= t.sym_size(place);
        }
        return t.permute(order).contiguous().view_symint(sizes);
      };
      const Tensor x = merged(f.x, f.rows);
      const Tensor y = merged(f.y, f.columns);
      const c10::SymInt m = x.sym_size(1);
      const c10::SymInt n = y.sym_size(2);
      const Tensor product = contraction(x, y, {x.sym_size(0), m, n, 1}, {m * n, n, 1, 1}, /*exact=*/true);
      SizeVector sizes;
      at::DimVector back(order.size());
      for (size_t i = 0; i < order.size(); ++i) {
        sizes.push_back(result.sizes[order[i]]);
        back[order[i]] = static_cast<int64_t>(i);
      }
      return product.view_symint(sizes).permute(back);
    }
  };

  static Tensor kernel(const Tensor& x, const Tensor& y, at::IntArrayRef dim, bool keepdim, at::ScalarType dtype) {
    const auto sizes = broadcast_sizes(x.sym_sizes(), y.sym_sizes());
    TORCH_CHECK(sizes, "torchops.", name, ": x ", x.sym_sizes(), " and y ", y.sym_sizes(), " do not broadcast");
    const Dims dims(name, dim, *sizes, keepdim);
    const c10::impl::ExcludeDispatchKeyGuard guard(c10::autocast_dispatch_keyset);
    const auto aligned = [&](const Tensor& t) { return with_rank(t, sizes->size()).to(dtype); };
    AsMatrices steps;
    const Tensor out = contract_pair(
        aligned(x), aligned(y), [&](int64_t place) { return !dims.has(place); }, steps);
    return out.contiguous().view_symint(dims.result_sizes());
  }

  static Verdict verdict(CallSite& site, const Tensor& x, const Tensor& y, at::IntArrayRef dim, bool /*keepdim*/,
                         at::ScalarType /*dtype*/) {
    const auto sizes = broadcast_sizes(x.sym_sizes(), y.sym_sizes());
    if (!sizes || x.dtype() != y.dtype()) return kInvalid;
    const Dims dims(name, dim, *sizes, /*keepdim=*/true);
    const std::array operands{with_rank(x, sizes->size()), with_rank(y, sizes->size())};
    // Summing one factor before it is multiplied could overflow where the products' sum does not.
    for (const int64_t place : dims.list()) {
      if (spans(operands[0], place) != spans(operands[1], place)) return declined("one factor is summed by itself");
    }
    // Torch's multiplication saves no copies, and this one may not use TF32.
    const at::NoTF32Guard full_precision;
    CallSite own = site;
    own.unshared = operands;
    Pricing pricing(own, operands);
    const at::AutoDispatchBelowADInplaceOrView guard;
    const Tensor out = contract_pair(
        operands[0], operands[1], [&](int64_t place) { return !dims.has(place); }, pricing);
    const strided::Target target = site.target(x);
    if (!target.cuda || !target.split_k || pricing.stock.calls == 0) return kNothingToGain;
    // The matrices are copied into BLAS's order, so it costs no more than that call and the pass that Inductor could
    // otherwise have fused away. A factor's copy takes the place of the factor, unless something else holds that.
    const Cost pass = Cost::of_pass(static_cast<double>(bytes_of(x) + bytes_of(y) + bytes_of(out)), target);
    const auto terms = static_cast<double>((dims.outputs() * dims.length()).expect_int());
    const Cost fused = Cost::of_launch(
        std::max(pass.device, terms / target.profile().torch.inductor_terms_per_us * strided::gemm::slowness(target)));
    // Within a step, a call of cuBLAS takes the host this many microseconds, and Inductor's own kernel would make none.
    constexpr double kBlasHostMicroseconds = 100;
    Cost ours = pricing.stock.total() + pricing.stock.calls * Cost{pass.device, kBlasHostMicroseconds};
    const int64_t copied = (site.is_shared(x) ? bytes_of(x) : 0) + (site.is_shared(y) ? bytes_of(y) : 0);
    ours.peak_bytes = std::max<int64_t>(copied - most_scratch(pricing.bytes), 0);
    return weigh(site, ours, pricing.stock.calls * fused, "it is a matrix product");
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchops, library) {
  define<Einsum, EinsumGrad, MultiplySum>(library);
  library.impl(Einsum::name,
               torch::dispatch(c10::DispatchKey::AutocastCUDA, &wiring::Kernels<Einsum>::autocast<at::kCUDA>));
  // Its kernel is in Python.
  library.def("_einsum_path(str equation, Tensor[] operands) -> int[]");
}

}  // namespace torchops
