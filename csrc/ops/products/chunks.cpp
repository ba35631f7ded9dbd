// Bounds the memory of the copies round a product, by doing it a range of one axis at a time. Both gradients go through
// each range together, so the incoming one is still packed only once.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty_like.h>

#include <deque>

#include "ops/products/contract.h"
#include "ops/support/memo.h"

namespace torchops {
namespace {

using namespace strided;

// Scratch may be this share of the operands and results. Less than the floor is not worth more launches.
constexpr int64_t kBudgetDivisor = 4, kBudgetFloor = int64_t{48} << 20, kBudgetCeiling = int64_t{4} << 30;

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

  void run(int64_t length) {
    for (size_t i = 0; i < products_.size(); ++i) {
      if (is_wide(i) && products_[i].scaling.beta != 0.0) sums_[i].copy_(products_[i].scaling.addend);
    }
    for_each_chunk(extent_of(products_, axis_), length,
                   [&](int64_t start, int64_t size) { contract_whole(over(start, size)); });
    for (size_t i = 0; i < products_.size(); ++i) {
      if (!is_wide(i)) continue;
      const Matrices& c = products_[i].c;
      const auto describe = [&]() -> torchops::Schedule {
        const int64_t wide = bytes_of(sums_[i]);
        const Cost cost = Cost::of_pass(static_cast<double>(wide + bytes_of(c.tensor)), target_for(c.tensor));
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

struct Cut {
  static constexpr int64_t kApart = -1;  // in place of an axis: each of two products is cut by itself

  int64_t axis, length;
  double microseconds;  // more than the whole would take
};

// The fastest cut that keeps within the budget. Nothing if the whole does, or if no cut can.
std::optional<Cut> search(Multiplications products, int64_t budget, const Target& target) {
  const Expense whole = expense_of(products, target);
  // Arithmetic is most of such a product, and chunks of so few tiles would leave much of each last wave idle.
  const bool few_tiles = whole.least_extent >= 1024 && whole.scratch_bytes <= 2 * kBudgetFloor;
  if (whole.scratch_bytes <= budget || few_tiles) return std::nullopt;
  std::optional<Cut> best;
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
      const Expense last = expense_of(chunks.over(extent - left, left), target);
      const Expense each = expense_of(chunks.over(length < extent - left ? length : 0, length), target);
      if (std::max(each.scratch_bytes, last.scratch_bytes) > room) continue;
      const auto others = static_cast<double>(ceil_div(extent, length) - 1);
      keep_faster(best, {axis, length, others * each.microseconds + last.microseconds - whole.microseconds});
      break;
    }
  }
  if (best || products.size() == 1) return best;
  // Every axis that suits one product may split the other's sum, and leave no room.
  double microseconds = -whole.microseconds;
  bool cuts = false;
  for (const Multiplication& alone : products) {
    const std::optional<Cut> own = search(alone, budget, target);
    cuts |= own.has_value();
    microseconds += expense_of(alone, target).microseconds + (own ? own->microseconds : 0);
  }
  return cuts ? std::optional(Cut{Cut::kApart, 0, microseconds}) : std::nullopt;
}

// The bytes of the tensors, if they are enough for their copies to matter, and otherwise 0.
int64_t weight_of(Multiplications products) {
  int64_t bytes = 0;
  for (const Multiplication& m : products) {
    if (m.a.tensor.numel() == 0 || m.b.tensor.numel() == 0 || m.scaling.alpha == 0.0) return 0;
    bytes += static_cast<int64_t>(m.c.tensor.nbytes());
  }
  bytes += static_cast<int64_t>(products[0].a.tensor.nbytes());
  if (products.size() == 1) bytes += static_cast<int64_t>(products[0].b.tensor.nbytes());
  return bytes > kBudgetFloor / 2 ? bytes : 0;
}

std::optional<Cut> cut_of(Multiplications products, int64_t bytes, const Target& target) {
  // ATen has no product of half types into fp32 on the CPU.
  if (bytes == 0 || !target.cuda) return std::nullopt;
  thread_local Memo<std::optional<Cut>> cuts;
  cuts.at(target);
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
    return search(products, std::clamp(bytes / kBudgetDivisor, kBudgetFloor, kBudgetCeiling), target);
  });
}

}  // namespace

void contract(Multiplications products) {
  const at::Tensor& first = products[0].a.tensor;
  if (first.is_meta() && recording() == nullptr) return;
  const int64_t bytes = weight_of(products);
  const std::optional<Cut> cut = bytes != 0 ? cut_of(products, bytes, target_for(first)) : std::nullopt;
  if (!cut) return contract_whole(products);
  if (cut->axis == Cut::kApart) {
    for (const Multiplication& alone : products) contract(alone);
    return;
  }
  const at::AutoDispatchBelowADInplaceOrView guard;
  Chunks(products, cut->axis, /*planning=*/false).run(cut->length);
}

int64_t most_scratch(int64_t bytes) { return std::max(bytes / kBudgetDivisor, 2 * kBudgetFloor); }

double price_chunks(Multiplications products, const Target& target) {
  const std::optional<Cut> cut = cut_of(products, weight_of(products), target);
  return cut ? std::max(cut->microseconds, 0.0) : 0;
}

}  // namespace torchops
