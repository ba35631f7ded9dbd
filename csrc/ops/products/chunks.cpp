// Keeps a product's scratch within its budget, by a leaner route or by doing it a range of one axis at a time. Both
// gradients go through each range together, so the incoming one is still packed only once.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty_like.h>

#include <deque>

#include "ops/products/budget.h"
#include "ops/support/memo.h"

namespace torchops {
namespace {

using namespace strided;

// The axes are M, N and K of the first product, and then those of the batch from the innermost outwards.
constexpr int64_t kM = 0, kN = 1, kK = 2, kFirstBatch = 3;

// Where each tensor of a product has an axis. Negative if it lacks it, or broadcasts along it.
std::array<int64_t, 3> dims_of(Multiplications products, size_t index, int64_t axis) {
  const Multiplication& m = products[index];
  // The second gradient's M is the first's N, and its K the first's M.
  if (index == 1 && axis < kFirstBatch) axis = (axis + 2) % 3;
  const auto dim = [&](const Matrices& t, int64_t rows, int64_t columns) {
    const int64_t d = axis >= kFirstBatch ? t.batch_rank() - 1 - (axis - kFirstBatch)
                      : axis == rows      ? t.row_dim
                      : axis == columns   ? t.column_dim
                                          : Matrices::kAbsent;
    return d >= 0 && t.tensor.size(d) > 1 ? d : Matrices::kAbsent;
  };
  return {dim(m.a, kM, kK), dim(m.b, kK, kN), dim(m.c, kM, kN)};
}

int64_t extent_of(Multiplications products, int64_t axis) {
  const auto [a, b, c] = dims_of(products, 0, axis);
  const Multiplication& m = products[0];
  return a >= 0 ? m.a.tensor.size(a) : b >= 0 ? m.b.tensor.size(b) : c >= 0 ? m.c.tensor.size(c) : 1;
}

// The products over one range of an axis at a time. A result that lacks the axis is summed over the ranges, in fp32 if
// it has a half type.
class Chunks {
 public:
  // With `planning`, the sums are meta tensors.
  Chunks(Multiplications products, int64_t axis, bool planning) : products_(products), axis_(axis) {
    for (size_t i = 0; i < products.size(); ++i) {
      const at::Tensor& c = products[i].c.tensor;
      if (dims_of(products, i, axis)[gemm::C] >= 0) continue;
      splits_a_sum = true;
      sums_[i] = c;
      if (!at::isReducedFloatingType(c.scalar_type())) continue;
      sums_[i] = at::empty_like(c, c.options().dtype(at::kFloat).device(planning ? at::Device(at::kMeta) : c.device()));
      sum_bytes += static_cast<int64_t>(sums_[i].nbytes());
    }
  }

  // Valid until the next call.
  Multiplications over(int64_t start, int64_t length) {
    views_.clear();
    parts_.clear();
    const auto cut = [&](const at::Tensor& t, int64_t dim) -> const at::Tensor& {
      return views_.emplace_back(dim >= 0 && t.size(dim) > 1 ? t.narrow(dim, start, length) : t);
    };
    const auto like = [](const Matrices& whole, const at::Tensor& t) {
      return Matrices{t, whole.name, whole.row_dim, whole.column_dim, whole.conj};
    };
    for (size_t i = 0; i < products_.size(); ++i) {
      const Multiplication& m = products_[i];
      const auto [a, b, c] = dims_of(products_, i, axis_);
      const at::Tensor& result = c >= 0 ? cut(m.c.tensor, c) : sums_[i];
      Scaling scaling = m.scaling;
      if (c < 0 && start > 0) scaling.beta = 1;
      if (c < 0 ? start > 0 || is_wide(i) : scaling.addend.is_same(m.c.tensor)) {
        scaling.addend = result;
      } else if (c >= 0 && scaling.beta != 0.0) {
        scaling.addend = cut(scaling.addend, c - result.dim() + scaling.addend.dim());
      }
      parts_.push_back({like(m.a, cut(m.a.tensor, a)), like(m.b, cut(m.b.tensor, b)), like(m.c, result), scaling,
                        !m.may_take_tf32()});
    }
    return parts_;
  }

  void run(int64_t length, const Target& target) {
    for (size_t i = 0; i < products_.size(); ++i) {
      if (is_wide(i) && products_[i].scaling.beta != 0.0) sums_[i].copy_(products_[i].scaling.addend);
    }
    for_each_chunk(extent_of(products_, axis_), length,
                   [&](int64_t start, int64_t size) { PlannedProducts(over(start, size), target).run(); });
    for (size_t i = 0; i < products_.size(); ++i) {
      if (!is_wide(i)) continue;
      const Matrices& c = products_[i].c;
      const auto describe = [&]() -> torchops::Schedule {
        const int64_t wide = bytes_of(sums_[i]);
        const Cost cost = Cost::of_pass(static_cast<double>(wide + bytes_of(c.tensor)), target);
        return {{c10::str(c.name, " sum"), {"copy", "rounds it", bytes_of(c.tensor), wide}, cost.device}};
      };
      issue(c.tensor, describe, [&](Stream /*stream*/) { c.tensor.copy_(sums_[i]); });
    }
  }

  bool splits_a_sum = false;
  int64_t sum_bytes = 0;

 private:
  bool is_wide(size_t index) const {
    return sums_[index].defined() && !sums_[index].is_same(products_[index].c.tensor);
  }

  Multiplications products_;
  int64_t axis_;
  std::array<at::Tensor, 2> sums_;
  std::deque<at::Tensor> views_;
  std::vector<Multiplication> parts_;
};

// A way to keep within a budget.
struct Cut {
  // In place of an axis: a route that takes less scratch, or each of two products by itself.
  static constexpr int64_t kNone = -1, kApart = -2;

  int64_t axis, length;
  int64_t budget;
  double microseconds;  // more than the fastest plans would take
};

// What the host takes to cut a chunk and launch its steps. The GPU waits for that where a chunk is shorter.
constexpr double kChunkHostMicroseconds = 30;

// The fastest of the cuts that keep within the budget. Nothing if the fastest plans do, or if no cut can.
std::optional<Cut> search(Multiplications products, int64_t budget, const Target& target) {
  const PlannedProducts whole(products, target);
  if (whole.scratch_bytes <= budget) return std::nullopt;
  std::optional<Cut> best;
  if (const PlannedProducts lean(products, target, budget); lean.scratch_bytes <= budget)
    best = {Cut::kNone, 0, budget, lean.microseconds - whole.microseconds};
  const Multiplication& m = products[0];
  for (int64_t axis = 0; axis < kFirstBatch + std::max({m.a.batch_rank(), m.b.batch_rank(), m.c.batch_rank()});
       ++axis) {
    const int64_t extent = extent_of(products, axis);
    if (extent == 1) continue;
    Chunks chunks(products, axis, /*planning=*/true);
    const int64_t room = budget - chunks.sum_bytes;
    if (room <= 0 || (chunks.splits_a_sum && !target.split_k)) continue;
    // Some of the scratch may not shrink with the range, so a few more chunks are tried.
    const int64_t least = ceil_div(whole.scratch_bytes, room);
    for (int64_t parts = least; parts <= 4 * least; parts += ceil_div(parts, 8)) {
      const int64_t length = chunk_length(extent, parts);
      if (length >= extent) continue;
      const int64_t left = (extent - 1) % length + 1;
      // Only BLAS writes a wider sum, and it counts in 32 bits.
      if (chunks.sum_bytes != 0 && std::max(m.a.tensor.numel(), m.b.tensor.numel()) / extent * length > INT32_MAX)
        continue;
      const PlannedProducts last(chunks.over(extent - left, left), target);
      const PlannedProducts each(chunks.over(length < extent - left ? length : 0, length), target);
      if (std::max(each.scratch_bytes, last.scratch_bytes) > room) continue;
      const auto others = static_cast<double>(ceil_div(extent, length) - 1);
      const double time = others * std::max(each.microseconds, kChunkHostMicroseconds) + last.microseconds;
      keep_faster(best, {axis, length, budget, time - whole.microseconds});
      break;
    }
  }
  if (products.size() == 1) return best;
  // Every axis that suits one product may split the other's sum, and leave no room.
  double microseconds = -whole.microseconds;
  bool cuts = false;
  bool fits = true;
  for (const Multiplication& alone : products) {
    const PlannedProducts fastest(alone, target);
    const std::optional<Cut> own = search(alone, budget, target);
    cuts |= own.has_value();
    fits &= own || fastest.scratch_bytes <= budget;
    microseconds += fastest.microseconds + (own ? own->microseconds : 0);
  }
  if (fits || (cuts && !best)) keep_faster(best, {Cut::kApart, 0, budget, microseconds});
  return best;
}

// `budget` is 0 for the products' own.
std::optional<Cut> cut_of(Multiplications products, const PlannedProducts& whole, int64_t budget,
                          const Target& target) {
  // ATen has no product of half types into fp32 on the CPU.
  if (!target.cuda || whole.scratch_bytes == 0 || whole.scratch_bytes <= std::max(budget, usual_budget(products)))
    return std::nullopt;
  thread_local Memo<std::optional<Cut>> cuts;
  cuts.at(target).with({budget});
  for (const Multiplication& m : products) {
    const at::Tensor& addend = m.scaling.addend;
    cuts.with({m.exact, m.scaling.beta == 0.0, m.scaling.beta == 1.0, addend.is_same(m.c.tensor),
               addend.defined() ? addend.numel() : 0});
    for (const Matrices* t : {&m.a, &m.b, &m.c}) {
      cuts.with({t->row_dim, t->column_dim, t->conj}).with_layout(t->tensor);
    }
  }
  return cuts.get([&] {
    const at::AutoDispatchBelowADInplaceOrView guard;
    return search(products, budget != 0 ? budget : full_budget(products, whole.scratch_bytes), target);
  });
}

void contract_within(Multiplications products, int64_t budget, const Target& target) {
  const PlannedProducts whole(products, target);
  const std::optional<Cut> cut = cut_of(products, whole, budget, target);
  if (!cut) return whole.run();
  if (cut->axis == Cut::kNone) return PlannedProducts(products, target, cut->budget).run();
  if (cut->axis == Cut::kApart) {
    for (const Multiplication& alone : products) contract_within(alone, cut->budget, target);
    return;
  }
  const at::AutoDispatchBelowADInplaceOrView guard;
  Chunks(products, cut->axis, /*planning=*/false).run(cut->length, target);
}

}  // namespace

void contract(Multiplications products) {
  const auto has_work = [](const Multiplication& m) { return needs_plan(m.c.tensor); };
  if (std::any_of(products.begin(), products.end(), has_work))
    contract_within(products, 0, target_for(products[0].a.tensor));
}

double price_chunks(Multiplications products, const Target& target) {
  const std::optional<Cut> cut = cut_of(products, PlannedProducts(products, target), 0, target);
  return cut ? std::max(cut->microseconds, 0.0) : 0;
}

}  // namespace torchops
