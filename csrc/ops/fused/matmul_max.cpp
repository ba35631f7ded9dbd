// matmul_max, and the form of it that a compiled product and maximum become.
#include <ATen/ops/empty.h>
#include <ATen/ops/matmul.h>

#include "ops/einsum/verdict.h"
#include "ops/fused/scores.h"
#include "ops/reductions/passes.h"
#include "strided/gemm/argmax/plan.h"

namespace torchops {
namespace {

using namespace strided;
namespace argmax = gemm::argmax;

constexpr double kLowest = -std::numeric_limits<double>::infinity();

// The most scores that are stored at once where there is no fused kernel. They then stay in a GPU's L2 cache.
constexpr int64_t kChunkBytes = int64_t{16} << 20;

argmax::Problem describe_scores(const Scores& s, const Tensor& values) {
  const auto axis = [&](int64_t in_x, int64_t in_y, int64_t in_result, int64_t in_mask) {
    Axis<4> found;
    attach(found, gemm::A, s.x, in_x);
    attach(found, gemm::B, s.y, in_y);
    attach(found, gemm::C, values, in_result);
    if (s.mask.defined()) attach(found, argmax::MASK, s.mask, in_mask);
    return found;
  };
  const int64_t rank = s.rank();
  argmax::Problem p{.dtype = *engine_type(values.scalar_type()),
                    .along = axis(-1, rank, -1, rank),
                    .k = axis(rank, rank + 1, -1, -1),
                    .alignment = {alignment(s.x), alignment(s.y)}};
  const auto groups = s.groups();
  for (const auto& [group, axes] : {std::pair(0, &p.batch), std::pair(1, &p.m), std::pair(2, &p.others)}) {
    for (const int64_t d : groups[group]) axes->push_back(axis(d, d, d, d));
  }
  return p;
}

// Views of a part of the scores' operands, as Scores has them, and of its results.
struct ScoreChunk {
  Tensor x, y, mask, values, indices;

  ScoreChunk along(int64_t d, int64_t start, int64_t length) const {
    const auto part = [&](const Tensor& t) { return t.defined() && t.size(d) > 1 ? t.narrow(d, start, length) : t; };
    return {part(x), part(y), part(mask), part(values), part(indices)};
  }
};

// Stores the scores of `length` columns at a time. Each such part leaves its maxima, and the first of the best wins.
void maximise_columns(const ScoreChunk& c, int64_t length) {
  const int64_t rank = c.values.dim();
  const int64_t columns = c.y.size(-2);
  const int64_t parts = ceil_div(columns, length);
  const int64_t results = c.values.numel();
  const auto of_parts = [&](const Tensor& like) {
    return at::empty({parts, round_up(results, kVectorBytes)}, like.options()).narrow(1, 0, results);
  };
  const Tensor best = of_parts(c.values);
  const Tensor places = of_parts(c.indices);
  for_each_chunk(columns, length, [&](int64_t start, int64_t size) {
    const Tensor scores =
        torchops::matmul(c.x, c.y.select(rank - 1, 0).narrow(-2, start, size), false, /*transpose_y=*/true);
    issue(scores, [&](Stream /*stream*/) {
      if (c.mask.defined())
        scores.masked_fill_((c.mask.size(-1) > 1 ? c.mask.narrow(-1, start, size) : c.mask).logical_not(), kLowest);
    });
    const auto own = [&](const Tensor& t) { return t[start / length].view(c.values.sizes()); };
    run_extremum({.dims = Dims("matmul_max", rank, scores.sym_sizes(), false),
                  .layout = scores.sym_strides(),
                  .x = scores,
                  .out = own(best),
                  .record = own(places)},
                 1, Selection::first);
  });
  issue(best, [&](Stream /*stream*/) {
    Tensor values = best;
    Tensor indices = places;
    if (parts > 1) {
      std::tie(values, indices) = best.max(0, /*keepdim=*/true);
      indices = places.gather(0, indices).add_(indices, length);
    }
    c.values.copy_(values.view(c.values.sizes()));
    c.indices.copy_(indices.view(c.values.sizes()));
  });
}

// Cuts the batch first. Then x is cut down to the side of a square chunk, and y last, so that neither is read again
// more often than the chunks' size makes necessary.
void maximise_in_chunks(const ScoreChunk& c, const std::array<at::DimVector, 3>& groups) {
  const int64_t most = kChunkBytes / c.values.element_size();
  const int64_t columns = c.y.size(-2);
  const auto needed = static_cast<int64_t>(
      std::ceil(static_cast<double>(c.values.numel()) * static_cast<double>(columns) / static_cast<double>(most)));
  for (size_t group = 0; group < groups.size() && needed > 1; ++group) {
    int64_t longest = 0;
    int64_t size = 1;
    for (const int64_t d : groups.at(group)) {
      if (size == 1 || c.values.size(d) > c.values.size(longest)) longest = d;
      size *= c.values.size(d);
    }
    const int64_t parts = std::min(needed, ceil_div(size, group == 1 ? static_cast<int64_t>(std::sqrt(most)) : 1));
    if (parts == 1) continue;
    const int64_t extent = c.values.size(longest);
    return for_each_chunk(extent, chunk_length(extent, parts), [&](int64_t start, int64_t length) {
      maximise_in_chunks(c.along(longest, start, length), groups);
    });
  }
  maximise_columns(c, chunk_length(columns, needed));
}

struct MatmulMax : Operator {
  static constexpr const char* name = "matmul_max";
  static constexpr const char* schema = "(Tensor x, Tensor y, *, Tensor? mask=None) -> (Tensor values, Tensor indices)";
  static constexpr Autocast autocast = Autocast::lower_precision;

  static Pair kernel(const Tensor& x, const Tensor& y, const OptionalTensor& mask) {
    const Scores s(name, x, y, mask);
    const Tensor values = at::empty_symint(s.sizes, x.options());
    const Tensor indices = at::empty_symint(s.sizes, x.options().dtype(at::kLong));
    if (!needs_plan(values)) return {values, indices};
    const auto plan = select(argmax::routes(), describe_scores(s, values), native_target_for(values));
    if (plan->route->role == Role::reference) {
      maximise_in_chunks({s.x, s.y, s.mask, values, indices}, s.groups());
      return {values, indices};
    }
    const auto describe = [&]() -> Schedule {
      const std::string detail = static_cast<const argmax::FusedPlan&>(*plan).core.describe();
      return {{"out", {plan->route->name, detail, 0, 0, plan->shared_bytes}, plan->microseconds}};
    };
    issue(values, describe, [&](Stream stream) {
      plan->route->run(*plan,
                       {address(s.x), address(s.y), static_cast<const bool*>(address(s.mask)), address(values),
                        indices.data_ptr<int64_t>()},
                       stream);
    });
    return {values, indices};
  }

  static Pair stock(const Tensor& x, const Tensor& y, const OptionalTensor& mask) {
    const Tensor scores = at::matmul(x, y);
    return (mask ? scores.masked_fill(mask->logical_not(), kLowest) : scores).max(-1);
  }

  static auto saved(const Pair& results, const Tensor& x, const Tensor& y, const OptionalTensor& mask) {
    return std::tuple(x, y, std::get<1>(results), mask.value_or(Tensor()));
  }

  static Pair backward(const Backprop& back, const Tensor& x, const Tensor& y, const Tensor& indices,
                       const Tensor& mask) {
    return matmul_max_grad(x, y, indices, back[0], {back.wants(0), back.wants(1)}, if_defined(mask));
  }
};

// einsum(equation, x, y).masked_fill(hidden, -inf).max(dim, keepdim), in `dtype`. Only one operand may move along
// `dim`, and every label that the result lacks must be in both.
struct EinsumMax : Operator {
  static constexpr const char* name = "_einsum_max";
  static constexpr const char* schema =
      "(str equation, Tensor x, Tensor y, Tensor? hidden, int dim, bool keepdim, ScalarType dtype) -> (Tensor, Tensor)";
  static constexpr Autograd autograd = Autograd::decomposed;

  static Pair kernel(std::string_view equation, const Tensor& x, const Tensor& y, const OptionalTensor& hidden,
                     int64_t dim, bool keepdim, at::ScalarType dtype) {
    // The types are those that autocast gave the chain.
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

  // Inductor would store the scores and read them. For a gradient it writes them again, and multiplies them twice.
  static Verdict verdict(CallSite& site, std::string_view equation, const Tensor& x, const Tensor& y,
                         const OptionalTensor& hidden, int64_t dim, bool keepdim, at::ScalarType dtype) {
    const strided::Target target = site.target(x);
    const std::array operands{x, y};
    const bool differentiates = site.differentiates(x) || site.differentiates(y);
    Cost ours = price(target, [&] { kernel(equation, x, y, hidden, dim, keepdim, dtype); });
    CallSite own = site;
    own.unshared = operands;
    Pricing pricing(own, operands);
    const at::AutoDispatchBelowADInplaceOrView guard;
    const Aligned all = align_all(equation, operands).value();
    const Tensor scores = evaluate(all, {}, pricing);
    const Cost pass = Cost::of_pass(static_cast<double>(bytes_of(scores)), target);
    Cost stock = pricing.stock.total() + (differentiates ? 2 : 1) * pass;
    stock.peak_bytes = bytes_of(scores);
    // For each result, the backward lists and sorts five words, and reads a row of each operand.
    const int64_t results = scores.numel() / scores.size(dim);
    const int64_t row_bytes = c10::multiply_integers(all.operands[0].sizes().slice(scores.dim())) * x.element_size();
    if (differentiates) ours += 2 * Cost::of_pass(static_cast<double>(results * (row_bytes + 16)), target);
    ours.peak_bytes += differentiates ? 20 * results : 0;
    return weigh(site, ours, stock, "its scores need not be stored");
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

TORCH_LIBRARY_FRAGMENT(torchops, library) { define<MatmulMax, EinsumMax>(library); }

}  // namespace torchops
