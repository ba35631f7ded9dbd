// One kernel finds the maxima where there is one. Otherwise the scores are stored a chunk at a time.
#include "ops/fused/maxima.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/where.h>

#include "ops/products/contract.h"
#include "ops/products/product.h"
#include "ops/reductions/passes.h"

namespace torchops {
namespace {

using namespace strided;
namespace argmax = gemm::argmax;
using Kind = Adjustment::Kind;
using argmax::kTiesPerWord;

// The most scores that are stored at once where there is no fused kernel. They then stay in a GPU's L2 cache.
constexpr int64_t kChunkBytes = int64_t{16} << 20;

argmax::Problem describe_scores(const Scores& s, const Adjustments& adjustments, const Tensor& values) {
  const auto axis = [&](int64_t in_x, int64_t in_y, int64_t in_result, int64_t in_operands) {
    Axis<argmax::kOperands> found;
    attach(found, gemm::A, s.x, in_x);
    attach(found, gemm::B, s.y, in_y);
    attach(found, gemm::C, values, in_result);
    for (int i = 0; i < std::min(static_cast<int>(adjustments.size()), argmax::kMostAdjustments); ++i) {
      if (adjustments[i].operand.defined()) attach(found, argmax::ADJUSTMENTS + i, adjustments[i].operand, in_operands);
    }
    return found;
  };
  const int64_t rank = s.rank();
  argmax::Problem p{.dtype = *engine_type(s.x.scalar_type()),
                    .widens = values.scalar_type() != s.x.scalar_type(),
                    .along = axis(-1, rank, -1, rank),
                    .k = axis(rank, rank + 1, -1, -1),
                    .alignment = {alignment(s.x), alignment(s.y)},
                    .adjustments = {adjustments.begin(), adjustments.end()}};
  const auto groups = s.groups();
  for (const auto& [group, axes] : {std::pair(0, &p.batch), std::pair(1, &p.m), std::pair(2, &p.others)}) {
    for (const int64_t d : groups[group]) axes->push_back(axis(d, d, d, d));
  }
  return p;
}

// Which bit of its word each column has.
Tensor tie_bits(const Tensor& columns) {
  return columns.remainder(2).mul(kTiesPerWord / 2).add(columns.remainder(kTiesPerWord).floor_divide(2));
}

// Work in ATen's operators that reads and writes a chunk's scores this many times.
void issue_passes(const Tensor& scores, const char* what, size_t passes, c10::function_ref<void()> run) {
  const auto describe = [&]() -> Schedule {
    const Cost pass = Cost::of_pass(2.0 * static_cast<double>(bytes_of(scores)), target_for(scores));
    return Schedule(passes, {"scores", {"chunks", what}, pass.device});
  };
  issue(scores, describe, [&](Stream /*stream*/) { run(); });
}

// Views of a part of the scores' operands, as Scores has them, and of its results.
struct ScoreChunk {
  Tensor x, y;
  Adjustments adjustments;
  Tensor values, indices, ties, tie_counts;

  ScoreChunk along(int64_t d, int64_t start, int64_t length) const {
    ScoreChunk c = *this;
    const auto cut = [&](Tensor& t) { t = t.defined() && t.size(d) > 1 ? t.narrow(d, start, length) : t; };
    for (Tensor* t : {&c.x, &c.y, &c.values, &c.indices, &c.ties, &c.tie_counts}) cut(*t);
    for (Adjustment& a : c.adjustments) cut(a.operand);
    return c;
  }

  Tensor scores(int64_t start, int64_t size) const {
    const Tensor product =
        torchops::matmul(x, y.select(values.dim() - 1, 0).narrow(-2, start, size), false, /*transpose_y=*/true);
    const bool widens = product.dtype() != values.dtype();
    Tensor all = widens ? at::empty(product.sizes(), values.options()) : product;
    issue_passes(all, "adjusted in place", adjustments.size() + (widens ? 1 : 0), [&] {
      if (widens) all.copy_(product);
      for (const Adjustment& a : adjustments) {
        const Tensor t = a.operand.defined() && a.operand.size(-1) > 1 ? a.operand.narrow(-1, start, size) : a.operand;
        if (a.kind == Kind::multiply) all.mul_(t);
        if (a.kind == Kind::add) all.add_(t);
        if (a.kind == Kind::scale) all.mul_(a.constant);
        if (a.kind == Kind::fill) all.masked_fill_(t.logical_not(), a.constant);
      }
    });
    return all;
  }
};

// The same products as found the maxima, and so the same bits. `length` is a multiple of a word's columns.
void record_ties(const ScoreChunk& c, int64_t length) {
  issue(c.values, [&](Stream /*stream*/) { c.tie_counts.zero_(); });
  for_each_chunk(c.y.size(-2), length, [&](int64_t start, int64_t size) {
    const Tensor scores = c.scores(start, size);
    issue_passes(scores, "compared with the maxima", 4, [&] {
      const int64_t words = ceil_div(size, kTiesPerWord);
      const Tensor tied = at::constant_pad_nd(scores.eq(c.values.unsqueeze(-1)), {0, words * kTiesPerWord - size});
      const Tensor bits = tied.unflatten(-1, {words, kTiesPerWord}).to(at::kInt);
      c.tie_counts.add_(bits.sum({-2, -1}, /*keepdim=*/false, at::kInt));
      bits.bitwise_left_shift_(tie_bits(at::arange(kTiesPerWord, bits.options())));
      c.ties.narrow(-1, start / kTiesPerWord, words).copy_(bits.sum(-1, /*keepdim=*/false, at::kInt));
    });
  });
}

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
    const Tensor scores = c.scores(start, size);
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
  const int64_t length = std::min(columns, round_up(chunk_length(columns, needed), kTiesPerWord));
  maximise_columns(c, length);
  if (c.ties.defined()) record_ties(c, length);
}

// An adjustment's kind is its number. Those that have an operand take the next one.
struct AdjustedMax : Operator {
  static constexpr const char* name = "_adjusted_max";
  static constexpr const char* schema =
      "(Tensor x, Tensor y, int[] kinds, float[] constants, Tensor[] operands, ScalarType dtype, bool finds_ties) -> "
      "(Tensor, Tensor, Tensor, Tensor)";
  static constexpr Autograd autograd = Autograd::none;

  static std::tuple<Tensor, Tensor, Tensor, Tensor> kernel(const Tensor& x, const Tensor& y, at::IntArrayRef kinds,
                                                           at::ArrayRef<double> constants, at::TensorList operands,
                                                           at::ScalarType type, bool finds_ties) {
    const at::AutoDispatchBelowADInplaceOrView guard;
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const Scores s(name, x, y, std::nullopt);
    TORCH_CHECK(type == x.scalar_type() || (type == at::kFloat && x.element_size() == 2), "torchops.", name,
                ": scores of ", x.scalar_type(), " cannot be compared in ", type);
    const auto scales = std::count(kinds.begin(), kinds.end(), static_cast<int64_t>(Kind::scale));
    TORCH_CHECK(constants.size() == kinds.size() && operands.size() + scales == kinds.size(), "torchops.", name,
                ": each adjustment needs a constant, and all but a scale need an operand");
    Adjustments adjustments;
    const Tensor* next = operands.begin();
    for (size_t i = 0; i < kinds.size(); ++i) {
      TORCH_CHECK(kinds[i] >= 0 && kinds[i] <= static_cast<int64_t>(Kind::fill), "torchops.", name, ": ", kinds[i],
                  " is no kind of adjustment");
      const auto kind = static_cast<Kind>(kinds[i]);
      const at::ScalarType own = kind == Kind::fill ? at::kBool : type;
      adjustments.push_back(
          {{kind, constants[i]}, kind == Kind::scale ? Tensor() : s.broadcast(name, "an operand", *next++, own)});
    }
    const auto [values, indices, ties, tie_counts] = maximise(s, adjustments, type, finds_ties);
    const auto or_empty = [&](const Tensor& t) {
      return t.defined() ? t : at::empty({0}, x.options().dtype(at::kInt));
    };
    return {values, indices, or_empty(ties), or_empty(tie_counts)};
  }
};

}  // namespace

Tensor adjusted(Tensor scores, const Adjustments& adjustments) {
  for (const Adjustment& a : adjustments) {
    if (a.kind == Kind::multiply) scores = scores.mul(a.operand);
    if (a.kind == Kind::add) scores = scores.add(a.operand);
    if (a.kind == Kind::scale) scores = scores.mul(a.constant);
    if (a.kind == Kind::fill) scores = at::where(a.operand, scores, a.constant);
  }
  return scores;
}

Tensor Maxima::tied(const c10::SymInt& columns) const {
  const Tensor all = at::arange(at::Scalar(columns), indices.options());
  const Tensor words = ties.index_select(-1, all.floor_divide(kTiesPerWord));
  return words.bitwise_right_shift(tie_bits(all).to(at::kInt)).bitwise_and(1).ne(0);
}

Maxima maximise(const Scores& s, const Adjustments& adjustments, at::ScalarType type, bool finds_ties) {
  const auto empty = [&](Sizes sizes, at::ScalarType own) { return at::empty_symint(sizes, s.x.options().dtype(own)); };
  Maxima found{empty(s.sizes, type), empty(s.sizes, at::kLong), {}, {}};
  if (finds_ties) {
    SizeVector words = s.sizes;
    words.push_back((s.columns() + (kTiesPerWord - 1)) / kTiesPerWord);
    found.ties = empty(words, at::kInt);
    found.tie_counts = empty(s.sizes, at::kInt);
  }
  if (!needs_plan(found.values)) return found;
  const auto plan = select(argmax::routes(), describe_scores(s, adjustments, found.values), native_target_for(s.x));
  if (plan->route->role == Role::reference) {
    maximise_in_chunks({s.x, s.y, adjustments, found.values, found.indices, found.ties, found.tie_counts}, s.groups());
    return found;
  }
  const auto describe = [&] {
    const auto& fused = static_cast<const argmax::FusedPlan&>(*plan);
    const Summary summary{plan->route->name, fused.core.describe(), 0, 0, plan->shared_bytes};
    Schedule steps{{"out", summary, plan->microseconds}};
    if (finds_ties) steps.push_back({"ties", summary, fused.tie_microseconds});
    return steps;
  };
  issue(found.values, describe, [&](Stream stream) {
    argmax::Buffers buffers{address(s.x),
                            address(s.y),
                            {},
                            address(found.values),
                            found.indices.data_ptr<int64_t>(),
                            static_cast<int32_t*>(address(found.ties)),
                            static_cast<int32_t*>(address(found.tie_counts))};
    for (size_t i = 0; i < adjustments.size(); ++i) buffers.operands.at(i) = address(adjustments[i].operand);
    plan->route->run(*plan, buffers, stream);
  });
  return found;
}

Maxima adjusted_max(const Tensor& x, const Tensor& y, const Adjustments& adjustments, at::ScalarType type,
                    bool finds_ties) {
  std::vector<int64_t> kinds;
  std::vector<double> constants;
  std::vector<Tensor> operands;
  for (const Adjustment& a : adjustments) {
    kinds.push_back(static_cast<int64_t>(a.kind));
    constants.push_back(a.constant);
    if (a.operand.defined()) operands.push_back(a.operand.detach());
  }
  const auto [values, indices, ties, tie_counts] =
      call_below_autograd<AdjustedMax>(x.detach(), y.detach(), kinds, constants, operands, type, finds_ties);
  return {values, indices, ties, tie_counts};
}

TORCH_LIBRARY_FRAGMENT(torchops, library) { define<AdjustedMax>(library); }

}  // namespace torchops
