// matmul_max, and the form of it that a compiled product and maximum become.
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>

#include "ops/einsum/pairs.h"
#include "ops/fused/scores.h"
#include "ops/reductions/passes.h"
#include "ops/support/autocast.h"
#include "ops/support/planning.h"
#include "strided/gemm/argmax/plan.h"

#ifdef TORCHOPS_CUDA
#include <c10/cuda/CUDAStream.h>
#endif

namespace torchops {
namespace {

using namespace strided;
using namespace strided::gemm;
using Pair = std::tuple<Tensor, Tensor>;

constexpr double kLowest = -std::numeric_limits<double>::infinity();

// The most scores that are stored at once where there is no fused kernel. They then stay in a GPU's L2 cache.
constexpr int64_t kChunkBytes = int64_t{16} << 20;

// Returns false, having done nothing, where the kernel does not apply.
bool run_fused(const Scores& s, const Tensor& values, [[maybe_unused]] const Tensor& indices) {
  const auto axis = [&](int64_t in_x, int64_t in_y, int64_t in_result, int64_t in_mask) {
    Axis<4> found;
    attach(found, A, s.x, in_x);
    attach(found, B, s.y, in_y);
    attach(found, C, values, in_result);
    if (s.mask.defined()) attach(found, argmax::MASK, s.mask, in_mask);
    return found;
  };
  const int64_t rank = s.rank();
  argmax::Problem p{
      *engine_type(values.scalar_type()), {}, {}, {}, axis(-1, rank, -1, rank), axis(rank, rank + 1, -1, -1),
      {alignment(s.x), alignment(s.y)}};
  const auto groups = s.groups();
  for (const auto& [group, axes] : {std::pair(0, &p.batch), std::pair(1, &p.m), std::pair(2, &p.others)}) {
    for (const int64_t d : groups[group]) axes->push_back(axis(d, d, d, d));
  }
  const std::optional<argmax::Plan> plan = argmax::make_plan(p, target_for(values));
  if (!plan || values.is_cpu()) return false;
  if (values.is_meta()) report("out", {"fused", plan->core.describe(), 0, 0, plan->layout.memory.bytes});
#ifdef TORCHOPS_CUDA
  if (values.is_cuda()) {
    const c10::DeviceGuard guard(values.device());
    argmax::run(*plan,
                {address(s.x), address(s.y), static_cast<const bool*>(address(s.mask)), address(values),
                 indices.data_ptr<int64_t>()},
                c10::cuda::getCurrentCUDAStream());
  }
#endif
  return true;
}

// Halves the result's longest axis until the scores are few enough to store.
void run_in_chunks(const Tensor& x, const Tensor& y, const Tensor& mask, const Tensor& values, const Tensor& indices) {
  const int64_t rank = values.dim();
  if (values.numel() > 1 && values.numel() > kChunkBytes / values.element_size() / y.size(-2)) {
    const int64_t d = std::max_element(values.sizes().begin(), values.sizes().end()) - values.sizes().begin();
    const int64_t middle = std::min(round_up(values.size(d) / 2, values.size(d) > 64 ? 16 : 1), values.size(d) - 1);
    for (const auto& [begin, end] : {std::pair(int64_t{0}, middle), std::pair(middle, values.size(d))}) {
      const auto part = [&, begin = begin, end = end](const Tensor& t) {
        return t.defined() && t.size(d) > 1 ? t.slice(d, begin, end) : t;
      };
      run_in_chunks(part(x), part(y), part(mask), part(values), part(indices));
    }
    return;
  }
  const Tensor scores = torchops::matmul(x, y.select(rank - 1, 0), false, /*transpose_y=*/true);
  if (mask.defined() && !scores.is_meta()) scores.masked_fill_(mask.logical_not(), kLowest);
  const Tensor best = at::empty(values.sizes(), values.options());
  const Tensor places = at::empty(values.sizes(), indices.options());
  run_extremum(
      {Dims("matmul_max", rank, scores.sym_sizes(), false), scores.sym_strides(), scores, best, places, {}, {}}, 1,
      Selection::first);
  values.copy_(best);
  indices.copy_(places);
}

struct MatmulMax {
  static constexpr const char* name = "matmul_max";

  static Pair kernel(const Tensor& x, const Tensor& y, const OptionalTensor& mask) {
    const Scores s(name, x, y, mask);
    const Tensor values = at::empty_symint(s.sizes, x.options());
    const Tensor indices = at::empty_symint(s.sizes, x.options().dtype(at::kLong));
    if (needs_plan(values) && (x.numel() == 0 || !run_fused(s, values, indices)))
      merge_repeated_reports([&] { run_in_chunks(s.x, s.y, s.mask, values, indices); });
    return {values, indices};
  }

  static Pair stock(const Tensor& x, const Tensor& y, const OptionalTensor& mask) {
    const Tensor scores = at::matmul(x, y);
    return (mask ? scores.masked_fill(mask->logical_not(), kLowest) : scores).max(-1);
  }

  struct Function : torch::autograd::Function<Function> {
    static variable_list forward(AutogradContext* ctx, const Tensor& x, const Tensor& y, const OptionalTensor& mask) {
      const auto [values, indices] = call_below_autograd<MatmulMax>(x, y, mask);
      ctx->set_materialize_grads(false);
      ctx->mark_non_differentiable({indices});
      ctx->save_for_backward({x, y, indices, mask.value_or(Tensor())});
      return {values, indices};
    }

    static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
      if (!grads[0].defined()) return variable_list(3);
      const variable_list saved = saved_tensors(ctx);
      const auto [dx, dy] = matmul_max_grad(saved[0], saved[1], saved[2], strided_gradient(grads[0]),
                                            {ctx->needs_input_grad(0), ctx->needs_input_grad(1)}, if_defined(saved[3]));
      return {dx, dy, Tensor()};
    }
  };

  static Pair record(const Tensor& x, const Tensor& y, const OptionalTensor& mask) {
    const variable_list results = Function::apply(x, y, mask);
    return {results[0], results[1]};
  }
};

// einsum(equation, x, y).masked_fill(hidden, -inf).max(dim, keepdim), in `dtype`. Only one operand may move along
// `dim`, and every label that the result lacks must be in both.
struct EinsumMax {
  static constexpr const char* name = "_einsum_max";

  static Pair kernel(std::string_view equation, const Tensor& x, const Tensor& y, const OptionalTensor& hidden,
                     int64_t dim, bool keepdim, at::ScalarType dtype) {
    // Autocast may have been different where the product stood.
    const c10::impl::ExcludeDispatchKeyGuard guard(c10::autocast_dispatch_keyset);
    std::optional<Aligned> all = align_all(equation, {x.to(dtype), y.to(dtype)});
    TORCH_CHECK(all, "torchops.", name, ": the operands do not fit the equation ", equation);
    const int64_t rank = all->equation.result_rank;
    const int64_t along = c10::maybe_wrap_dim(dim, rank, /*wrap_scalar=*/false);
    if (spans(all->operands[0], along)) std::swap(all->operands[0], all->operands[1]);
    TORCH_CHECK(!spans(all->operands[0], along) && all->equation.rank > rank && (!hidden || hidden->dim() <= rank),
                "torchops.", name, ": ", equation, " has no columns along axis ", dim, " that the mask fits");
    TORCH_CHECK(same_sizes(all->operands[0].sym_sizes().slice(rank), all->operands[1].sym_sizes().slice(rank)),
                "torchops.", name, ": ", equation, " sums an axis of one operand alone");
    // The axes that are kept all become batch axes, which matmul_max folds.
    const auto matrices = [&](const Tensor& t) { return t.flatten(rank).movedim(along, -2); };
    const Tensor mask = hidden ? with_rank(hidden->logical_not(), rank).movedim(along, -1).unsqueeze(-2) : Tensor();
    const auto [values, indices] =
        matmul_max(matrices(all->operands[0]), matrices(all->operands[1]).mT(), if_defined(mask));
    const auto finish = [&](const Tensor& t) { return keepdim ? t.squeeze(-1).unsqueeze(along) : t.squeeze(-1); };
    return {finish(values), finish(indices)};
  }
};

}  // namespace

Scores::Scores(const char* op, const Tensor& left, const Tensor& right, const OptionalTensor& shown) {
  TORCH_CHECK(left.dim() >= 2 && right.dim() >= 2, "torchops.", op, ": x ", left.sym_sizes(), " and y ",
              right.sym_sizes(), " must have at least 2 dimensions");
  sizes = product_sizes({op}, left, right, {});
  TORCH_CHECK(is_real_floating(left.scalar_type()), "torchops.", op, " takes real floating types, not ",
              left.scalar_type());
  TORCH_CHECK_INDEX(
      !TORCH_GUARD_OR_FALSE(sizes.back().sym_eq(0)) && !TORCH_STATICALLY_KNOWN_TRUE(sizes.back().sym_gt(INT32_MAX)),
      "torchops.", op, ": y ", right.sym_sizes(), " must have from 1 to 2^31 - 1 columns");
  if (shown) {
    TORCH_CHECK(shown->scalar_type() == at::kBool && shown->device() == left.device(), "torchops.", op,
                ": mask must be bool on ", left.device(), ", but it is ", shown->scalar_type(), " on ",
                shown->device());
    const auto both = broadcast_sizes(sizes, shown->sym_sizes());
    TORCH_CHECK(both && same_sizes(*both, sizes), "torchops.", op, ": mask ", shown->sym_sizes(),
                " does not broadcast to the scores ", Sizes(sizes));
    mask = with_rank(*shown, sizes.size());
  }
  x = with_rank(left, sizes.size());
  y = with_rank(right, sizes.size()).mT().unsqueeze(-3);
  sizes.pop_back();
}

std::array<at::DimVector, 3> Scores::groups() const {
  std::array<at::DimVector, 3> found;
  for (int64_t d = 0; d < rank(); ++d) found[spans(x, d) == spans(y, d) ? 0 : spans(x, d) ? 1 : 2].push_back(d);
  return found;
}

Pair matmul_max(const Tensor& x, const Tensor& y, const OptionalTensor& mask) { return call<MatmulMax>(x, y, mask); }

TORCH_LIBRARY_FRAGMENT(torchops, library) {
  define<MatmulMax>(library, "(Tensor x, Tensor y, *, Tensor? mask=None) -> (Tensor values, Tensor indices)");
  define_autocast<MatmulMax, at::kCPU>(library);
  define_autocast<MatmulMax, at::kCUDA>(library);
  define_decomposed<EinsumMax>(library,
                               "(str equation, Tensor x, Tensor y, Tensor? hidden, int dim, bool keepdim, ScalarType "
                               "dtype) -> (Tensor, Tensor)");
}

}  // namespace torchops
